"""Encoded files to canvases."""

import json
import re

import msgspec
import numpy as np
from numpy.typing import NDArray

from covidnets.errors import BadInputError, RefusedError, SkippedError
from covidnets.imaging.canvas import CanvasSize, Grey
from covidnets.imaging.prepare import prepare
from covidnets.protocol import REFUSAL_AS_ROW, SliceRecord, Status
from covidnets.scans.reading import read_slice
from covidnets.server.admission import Admission
from covidnets.server.steps.base import (
    Counter,
    PythonModel,
    Request,
    Tensors,
    log_fault,
    optional_input,
    required_input,
    text_rows,
)
from covidnets.verdict.calibration import Calibration
from covidnets.verdict.records import draft_record


class Preprocess(PythonModel):
    def start(self, arguments: dict[str, str]) -> None:
        self.size = CanvasSize(*self.model.canvas)
        self.admission = Admission()
        self.limits = Calibration.of(self.version).screen
        self.refusals = Counter(
            "covidnets_refusals_total", "Slices turned away", "reason", self.model.version
        )

    def answer(self, request: Request) -> Tensors:
        if (files := optional_input(request, "IMAGE")) is not None:
            return self._from_files(request, files, ticket=0)
        if (files := optional_input(request, "ENSEMBLE_IMAGE")) is not None:
            with self.admission.ticket(len(files)) as ticket:
                return self._from_files(request, files, ticket)
        canvases = required_input(request, "ENSEMBLE_CANVAS", *self.model.canvas)
        with self.admission.ticket(len(canvases)) as ticket:
            return _tensors(canvases, [SliceRecord("ok", self.model.id)] * len(canvases), ticket)

    def _from_files(self, request: Request, files: NDArray[np.object_], ticket: int) -> Tensors:
        canvases = np.zeros((len(files), *self.model.canvas), np.uint8)
        records = [self._prepare(*row) for row in zip(files[:, 0], canvases, strict=True)]
        lone_refusal = len(records) == 1 and records[0].status != "ok"
        if lone_refusal and not json.loads(request.parameters()).get(REFUSAL_AS_ROW):
            raise BadInputError(f"{records[0].status}: {records[0].reason}")
        return _tensors(canvases, records, ticket)

    def _prepare(self, file: bytes, canvas: Grey) -> SliceRecord:
        self.jobs.begin_next()
        try:
            found = read_slice(file)
            prepared = prepare(found, self.size)
            record = draft_record(found, prepared, self.model.id, self.limits)
        except RefusedError as refusal:
            status: Status = "skipped" if isinstance(refusal, SkippedError) else "error"
            record = SliceRecord(status, self.model.id, str(refusal))
        except Exception as fault:
            # One file that trips a decoder must not fail the rest of its batch.
            record = SliceRecord("error", self.model.id, log_fault(fault))
        if record.reason is None:
            canvas[:] = prepared.canvas
            return record
        # Without its numbers and details, a reason is one of a few dozen texts.
        self.refusals.add(re.sub(r"\d[\d,.]*", "N", re.split(r"[:;(]", record.reason)[0]).strip())
        return record


def _tensors(canvases: Grey, records: list[SliceRecord], ticket: int) -> Tensors:
    return {
        "CANVAS": canvases,
        "SKIP": np.array([[record.status != "ok"] for record in records]),
        "DRAFT": text_rows(map(msgspec.json.encode, records)),
        "TICKET": np.full((len(records), 1), ticket, np.int64),
    }
