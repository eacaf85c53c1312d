"""What a prediction returns."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from covidnets.errors import CovidNetsError
from covidnets.protocol import ModelInfo, SliceRecord, Status
from covidnets.scans.sources import Source


@dataclass(frozen=True, eq=False, slots=True)
class SliceResult:
    source: Source
    record: SliceRecord
    # [classes, rows, columns] over the canvas; None for a refused slice.
    activation_maps: NDArray[np.float32] | None = field(default=None, repr=False)

    @property
    def path(self) -> str:
        return self.source.path

    @property
    def status(self) -> Status:
        return self.record.status

    @property
    def label(self) -> str | None:
        return self.record.label

    @property
    def probabilities(self) -> dict[str, float] | None:
        return self.record.probabilities

    @property
    def reason(self) -> str | None:
        return self.record.reason


@dataclass(frozen=True, eq=False)
class StudyResult:
    # The Series Instance UID, or else the path of the volume or folder. Repeats are numbered.
    id: str
    path: str
    label: str
    probabilities: dict[str, float]
    uncertain_because: tuple[str, ...]
    calibrated: bool
    # Files beside its slices that could not be read, and so may have been part of it.
    unreadable_files: int
    key_slices: tuple[SliceResult, ...] = field(repr=False)
    # From the feet to the head where positions are known, skipped slices included.
    slices: tuple[SliceResult, ...] = field(repr=False)

    @property
    def leading_class(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)


@dataclass(frozen=True)
class Prediction:
    slices: list[SliceResult]
    studies: list[StudyResult]
    # None when no input was fit to be sent.
    model: ModelInfo | None

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.slices)

    def study_of(self) -> dict[SliceResult, StudyResult]:
        return {result: study for study in self.studies for result in study.slices}


class InterruptedPredictionError(CovidNetsError):
    """The call failed partway. `partial` has the answers so far, and errors for the rest."""

    def __init__(self, cause: CovidNetsError, partial: Prediction) -> None:
        super().__init__(str(cause))
        self.partial, self.exit_code = partial, cause.exit_code
