"""Slice records to a study's verdict."""

import msgspec
import numpy as np

from covidnets.errors import BadInputError
from covidnets.protocol import MAX_STUDY_SLICES, UNCERTAIN, UNKNOWN_MODEL, ModelInfo, SliceRecord
from covidnets.repository import Repository
from covidnets.server.steps.base import (
    Counter,
    PythonModel,
    Request,
    Tensors,
    required_input,
    text_rows,
)
from covidnets.verdict.calibration import Calibration
from covidnets.verdict.rule import StudyRule, decide


class Study(PythonModel):
    def start(self, arguments: dict[str, str]) -> None:
        self.rules = {self.model.id: (self.model, Calibration.of(self.version).rule)}
        self.verdicts = Counter(
            "covidnets_studies_total", "Study verdicts", "label", self.model.version
        )
        for label in (*self.model.classes, UNCERTAIN):
            self.verdicts.add(label, 0)

    def answer(self, request: Request) -> Tensors:
        texts = required_input(request, "RECORDS")[0]
        if len(texts) > MAX_STUDY_SLICES:
            raise BadInputError(f"a study may have at most {MAX_STUDY_SLICES:,} slices")
        try:
            records = [msgspec.json.decode(text, type=SliceRecord) for text in texts]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise BadInputError("RECORDS must be RECORD outputs of the covidnets model") from None
        makers = {record.model for record in records if record.status == "ok"} or {self.model.id}
        if len(makers) > 1:
            raise BadInputError(
                "the records come from different models: send the older slices again"
            )
        verdict = decide(records, *self._rule_of(makers.pop()))
        self.verdicts.add(verdict.label)
        return {
            "PROBABILITIES": np.array([list(verdict.probabilities.values())], np.float32),
            "LABEL": text_rows([verdict.label]),
            "VERDICT": text_rows([msgspec.json.encode(verdict)]),
        }

    def _rule_of(self, model_id: str) -> tuple[ModelInfo, StudyRule]:
        """A study begun before an update gets the rule of the version that read its slices."""
        if model_id not in self.rules:
            for version in Repository(self.version.path.parents[1]).versions():
                if version.model.id == model_id:
                    self.rules[model_id] = version.model, Calibration.of(version).rule
        if model_id not in self.rules:
            raise BadInputError(UNKNOWN_MODEL)
        return self.rules[model_id]
