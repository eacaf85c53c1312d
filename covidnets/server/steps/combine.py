"""The networks' outputs to one result per slice."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from covidnets.errors import BadInputError
from covidnets.probability import softmax
from covidnets.protocol import NO_VALUE, SliceRecord
from covidnets.server.admission import Admission
from covidnets.server.steps.base import (
    Counter,
    PythonModel,
    Request,
    Tensors,
    optional_input,
    required_input,
    text_rows,
)
from covidnets.verdict.calibration import Calibration


class Combine(PythonModel):
    def start(self, arguments: dict[str, str]) -> None:
        self.calibration = Calibration.of(self.version)
        self.admission = Admission()
        self.identity = msgspec.json.encode(self.model)
        self.results = Counter(
            "covidnets_slices_total", "Slices classified", "label", self.model.version
        )
        for label in self.model.classes:
            self.results.add(label, 0)

    def answer(self, request: Request) -> Tensors:
        self.admission.finish(int(required_input(request, "TICKET").max()))
        classes = self.model.classes
        members = softmax(np.stack(self._inputs(request, "LOGITS", len(classes)), 1))
        probabilities = members.mean(1).astype(np.float32)
        class_maps = self._inputs(request, "MAPS", len(classes))
        grid = class_maps[0].shape[2:]
        maps = _mean_map(class_maps, grid)
        opacities = self._opacities(request)
        opacity_maps = np.full_like(maps[:, 0], NO_VALUE)
        if opacities:
            opacity_maps = 100 * _mean_map(opacities, grid)[:, 0]
        novelty = self._novelty(self._inputs(request, "FEATURES"))
        records = self._drafts(request)
        for row, record in enumerate(records):
            if record.status == "ok":
                record.label = classes[probabilities[row].argmax()]
                rounded = members[row].mean(0).round(6).tolist()
                record.probabilities = dict(zip(classes, rounded, strict=True))
                record.member_probabilities = members[row].round(6).tolist()
                record.novelty = None if novelty is None else round(float(novelty[row]), 4)
                if opacities:
                    share = float(np.mean([member[row].mean() for member in opacities]).clip(0, 1))
                    record.opacity_percent = round(100 * share, 2)
            else:
                probabilities[row] = maps[row] = opacity_maps[row] = NO_VALUE
        # Each increment is a message to Triton.
        labels = [record.label for record in records if record.label]
        for label in set(labels):
            self.results.add(label, labels.count(label))
        return {
            "PROBABILITIES": probabilities,
            "LABEL": text_rows(record.label or "" for record in records),
            "STATUS": text_rows(record.status for record in records),
            "REASON": text_rows(record.reason or "" for record in records),
            "ACTIVATION_MAPS": maps,
            "OPACITY_MAP": opacity_maps,
            "RECORD": text_rows(map(msgspec.json.encode, records)),
            "MODEL": text_rows([self.identity] * len(records)),
        }

    def _inputs(self, request: Request, name: str, *shape: int) -> list[NDArray[np.float32]]:
        names = (f"{name}_{index}" for index in range(len(self.model.members)))
        return [_finite_input(request, each, *shape) for each in names]

    def _opacities(self, request: Request) -> list[NDArray[np.float32]]:
        """The maps of those networks that have this output."""
        names = (f"OPACITY_{index}" for index in range(len(self.model.members)))
        sent = (name for name in names if optional_input(request, name) is not None)
        return [_finite_input(request, name) for name in sent]

    def _novelty(self, features: list[NDArray[np.float32]]) -> NDArray[np.float32] | None:
        if not self.calibration.spaces:
            return None
        weights = [member.weights_sha256 for member in self.model.members]
        widths = [len(self.calibration.spaces[key].mean) for key in weights]
        if widths != [rows.shape[1] for rows in features]:
            raise BadInputError(f"FEATURES must hold rows of {widths} values")
        return self.calibration.novelty(weights, features)

    def _drafts(self, request: Request) -> list[SliceRecord]:
        drafts = required_input(request, "DRAFT")
        try:
            return [msgspec.json.decode(draft, type=SliceRecord) for draft in drafts[:, 0]]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise BadInputError("DRAFT must come from the preprocess model") from None


def _finite_input(request: Request, name: str, *shape: int) -> NDArray[np.float32]:
    array = required_input(request, name, *shape)
    if not np.isfinite(array).all():
        raise BadInputError(f"a network's {name} are not finite")
    return array


def _mean_map(maps: list[NDArray[np.float32]], grid: tuple[int, ...]) -> NDArray[np.float32]:
    """On one grid: on some canvases, ResNets round up and DenseNets down."""
    total = np.zeros((*maps[0].shape[:2], *grid), np.float32)
    for member in maps:
        rows, columns = (
            np.minimum(np.arange(total.shape[axis]), member.shape[axis] - 1) for axis in (2, 3)
        )
        total += member[:, :, rows[:, None], columns] / len(maps)
    return total
