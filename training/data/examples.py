"""Slices decoded once, as the server would prepare them, with what is known about each."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from covidnets.errors import DataError
from covidnets.imaging.canvas import CanvasSize, Grey
from covidnets.imaging.prepare import Prepared
from covidnets.protocol import HEALTHY
from covidnets.scans.slices import Slice
from covidnets.training.data.folders import Mark
from covidnets.training.data.labels import classes_allowed, right_answers
from covidnets.training.data.lesion_masks import lesion_on_canvas
from covidnets.training.data.split_file import Entry

_NO_PIXELS = np.zeros((0, 0), np.uint8)


class Targets(NamedTuple):
    """What a network should say, with one row per slice."""

    # [slices, classes]: true for each right answer, taking the patient's label at face value.
    classes: Tensor
    # The slices of a patient who may be ill share a number if nobody marked them. Otherwise -1.
    bags: Tensor
    # The opaque share of the lung, or NaN.
    opacity: Tensor
    # [slices, classes]: the probabilities of an ensemble to imitate, or zeros.
    taught: Tensor

    def of(self, rows: Tensor) -> "Targets":
        return Targets(*(column[rows] for column in self))


@dataclass(frozen=True)
class Examples:
    """One row per slice."""

    canvases: Tensor
    boxes: Tensor
    targets: Targets
    # Numbers into `entries`, which has one for each study.
    studies: Tensor
    entries: tuple[Entry, ...]
    # Without their pixels.
    slices: tuple[Slice, ...]
    prepared: tuple[Prepared, ...]
    digests: frozenset[bytes]
    classes: tuple[str, ...]
    # The masks of ill slices that have one, by row.
    lesions: Mapping[int, Grey]

    def __len__(self) -> int:
        return len(self.canvases)

    @property
    def clear(self) -> Tensor:
        """The slices that are known to show no disease."""
        healthy = torch.tensor([name == HEALTHY for name in self.classes])
        return (self.targets.classes == healthy).all(1)

    @property
    def sources(self) -> NDArray[np.str_]:
        return np.array([self.entries[study].folder.source for study in self.studies.tolist()])

    @property
    def people(self) -> NDArray[np.intp]:
        names = [self.entries[study].who for study in self.studies.tolist()]
        return np.searchsorted(np.unique(names), names)

    def rows_by_study(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(self.studies == study) for study in range(len(self.entries))]


def load_examples(
    entries: Sequence[Entry], classes: Sequence[str], size: CanvasSize, purpose: str
) -> Examples:
    studies: dict[tuple[Entry, str | None], int] = {}
    rows, slices, crops, digests = [], [], [], set()
    lesions: dict[int, Grey] = {}
    for entry in tqdm(
        entries, f"reading {purpose} slices", unit=" folders", disable=None, leave=False
    ):
        label = entry.folder.label
        labelled = entry.folder.slices(size) if classes_allowed(label, classes) else ()
        for source, mark, found in labelled:
            if not found or not (right := right_answers(label, mark.shows_disease, classes)):
                continue
            study = studies.setdefault((entry, found.scan), len(studies))
            prepared, targets = found.prepared, _targets(right, mark, study, classes)
            if mark.mask and source.volume:
                raise DataError(f"{source.volume} is a volume, and a mask is for one slice")
            rows.append((prepared.canvas, astuple(prepared.box), study, *targets))
            if mark.mask and HEALTHY not in right:
                lesions[len(rows) - 1] = lesion_on_canvas(mark.mask, found)
            slices.append(replace(found.slice, grey=_NO_PIXELS))
            crops.append(replace(prepared, canvas=_NO_PIXELS))
            digests.add(found.digest)
    shown = {name for row in rows for name, right in zip(classes, row[3], strict=True) if right}
    if missing := set(classes) - shown:
        raise DataError(f"the {purpose} folders hold no slices of {', '.join(sorted(missing))}")
    canvases, boxes, numbers, answers_by_row, bags, opacity = (
        torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)
    )
    return Examples(
        canvases,
        boxes,
        Targets(answers_by_row, bags, opacity, torch.zeros(answers_by_row.shape)),
        numbers,
        tuple(entry for entry, _ in studies),
        tuple(slices),
        tuple(crops),
        frozenset(digests),
        tuple(classes),
        lesions,
    )


def _targets(
    right: tuple[str, ...], mark: Mark, study: int, classes: Sequence[str]
) -> tuple[list[bool], int, np.float32]:
    clear = right == (HEALTHY,)
    in_bag = HEALTHY in classes and not clear and mark.shows_disease is None
    if (percent := mark.opacity_percent) is None:
        percent = 0 if clear else np.nan
    return [name in right for name in classes], study if in_bag else -1, np.float32(percent / 100)
