"""Turning away what is not an axial chest CT slice that shows lung."""

from collections.abc import Sequence
from dataclasses import dataclass

from covidnets.errors import SkippedError


@dataclass(frozen=True)
class Measures:
    lung_share: float


@dataclass(frozen=True)
class ScreenLimits:
    lung_share: float = 0.02


def fit_limits(measures: Sequence[Measures]) -> ScreenLimits:
    return ScreenLimits(min([ScreenLimits.lung_share, *(each.lung_share for each in measures)]))


def screen(measures: Measures, limits: ScreenLimits) -> None:
    if measures.lung_share < limits.lung_share:
        raise SkippedError("no lung found")
