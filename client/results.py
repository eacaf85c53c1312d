"""What a prediction returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from covidnets.errors import CovidNetsError
from covidnets.protocol import UNCERTAIN, ModelInfo, SliceRecord, Status
from covidnets.scans.header import Header
from covidnets.scans.sources import Source

NO_RESULT = "no-result"


@dataclass(frozen=True, eq=False, slots=True)
class SliceResult:
    source: Source
    record: SliceRecord
    # [classes, rows, columns] over the canvas; None for a refused slice.
    activation_maps: NDArray[np.float32] | None = field(default=None, repr=False)
    # [rows, columns] over the canvas; None also from a model without that output.
    opacity_map: NDArray[np.float32] | None = field(default=None, repr=False)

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
    def opacity_percent(self) -> float | None:
        return self.record.opacity_percent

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
    opacity_percent: float | None = None
    # How much of the chest its classified slices stand for. None without positions.
    length_mm: float | None = None
    # Whether they cover both whole lungs.
    complete: bool = False

    @property
    def header(self) -> Header:
        return self.key_slices[0].source.header

    @property
    def classified_slices(self) -> int:
        return sum(result.status == "ok" for result in self.slices)

    @property
    def leading_class(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)


@dataclass(frozen=True, eq=False)
class ExamResult:
    """One DICOM study or one volume, with the verdict of its best series."""

    # A hash of whose exam it is, and which. It is the same in every run.
    id: str
    path: str
    # A class, `uncertain` or `no-result`. The last two have a reason.
    label: str
    reason: str | None
    chosen: StudyResult | None = field(repr=False)
    studies: tuple[StudyResult, ...] = field(repr=False)
    # Also those that are in no study: localizers, copies, and series without a usable slice.
    slices: tuple[SliceResult, ...] = field(repr=False)
    model: ModelInfo | None = field(repr=False)

    @property
    def header(self) -> Header:
        return self.chosen.header if self.chosen else self.slices[0].source.header

    @property
    def patient_id(self) -> str:
        return self.header.patient_id

    @property
    def accession_number(self) -> str:
        return self.header.accession_number

    @property
    def study_uid(self) -> str:
        return self.header.study_uid

    @property
    def study_date(self) -> str:
        return self.header.study_date

    @property
    def probabilities(self) -> dict[str, float] | None:
        return self.chosen.probabilities if self.chosen else None

    @property
    def opacity_percent(self) -> float | None:
        return self.chosen.opacity_percent if self.chosen else None

    @property
    def length_mm(self) -> float | None:
        return self.chosen.length_mm if self.chosen else None

    @property
    def reported(self) -> tuple[StudyResult, ...]:
        """The studies as their reports show them: none is confident if others contradict it."""
        if not (self.chosen and self.reason) or self.label == self.chosen.label:
            return self.studies
        return tuple(
            replace(
                study, label=UNCERTAIN, uncertain_because=(*study.uncertain_because, self.reason)
            )
            for study in self.studies
        )


@dataclass(frozen=True)
class Prediction:
    slices: list[SliceResult]
    studies: list[StudyResult]
    # None when no input was fit to be sent.
    model: ModelInfo | None
    exams: list[ExamResult] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: "Sequence[Prediction]") -> Self:
        return cls(
            [result for part in parts for result in part.slices],
            [study for part in parts for study in part.studies],
            next((part.model for part in reversed(parts) if part.model), None),
            [exam for part in parts for exam in part.exams],
        )

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.slices)

    def study_of(self) -> dict[SliceResult, StudyResult]:
        return {result: study for study in self.studies for result in study.slices}


class InterruptedPredictionError(CovidNetsError):
    """The call failed partway. `partial` has the answers so far, and errors for the rest."""

    def __init__(self, cause: CovidNetsError, partial: Prediction) -> None:
        super().__init__(str(cause))
        self.partial, self.exit_code = partial, cause.exit_code
