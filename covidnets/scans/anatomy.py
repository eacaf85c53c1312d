"""Checking a volume's stated orientation against the chest in it.

A volume that fails is refused, not turned: anatomy cannot tell a mirrored patient from a rare one.
"""

from collections.abc import Sequence

import numpy as np

from covidnets.errors import BadInputError
from covidnets.scans.slices import Values

_LUNG, _TISSUE, _BONE = 140, 160, 250  # grey levels
# An upright chest scores about 0.8 for its lungs and 0.4 for its spine.
_CLEAR_LUNGS, _CLEAR_SPINE = 0.3, 0.15
_MIN_SLICES = 3


def require_upright(greys: Sequence[Values], is_placeholder: bool) -> None:
    """A true header stands unless several slices contradict it. A placeholder needs support."""
    scores = np.array([_scores(grey) for grey in greys])
    upright, sideways = scores[:, 0] > _CLEAR_LUNGS, scores[:, 0] < -_CLEAR_LUNGS
    spine = scores[upright, 1].mean() if upright.any() else 0
    if sideways.sum() >= max(_MIN_SLICES, 2 * upright.sum()):
        finding = "the patient would lie sideways"
    elif spine < -_CLEAR_SPINE and (is_placeholder or upright.sum() >= _MIN_SLICES):
        finding = "the spine would lie in front"
    elif is_placeholder and (spine <= 0 or sideways.sum() > upright.sum()):
        finding = "it is an identity matrix, and no upright chest bears it out"
    else:
        return
    raise BadInputError(
        f"the volume's stated orientation does not fit its anatomy: {finding}. "
        "Save it with the scan's true geometry"
    )


def _scores(grey: Values) -> tuple[float, float]:
    """How clearly two lungs lie side by side, and how clearly the spine lies behind them."""
    tissue = grey > _TISSUE
    tissue &= np.roll(tissue, 1, 0) & np.roll(tissue, 1, 1)  # The table is thinner than this.
    lung = grey < _LUNG
    for axis in (0, 1):
        lung &= np.logical_or.accumulate(tissue, axis)
        lung &= np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
    if lung.mean() < 0.02:
        return 0, 0

    y, x = _across(lung.sum(axis=1)), _across(lung.sum(axis=0))
    if max(abs(tissue.sum(axis=1) @ y), abs(tissue.sum(axis=0) @ x)) > 0.45 * tissue.sum():
        return 0, 0  # Only one lung holds air.
    bone = grey >= min(_BONE, np.percentile(grey, 99) - 2)

    def flanks(lung: Values, y: Values, x: Values) -> float:
        """Lung on both sides, less lung on the line between them."""
        sides = _share(lung, abs(y) < 0.6, abs(abs(x) - 0.7) < 0.15)
        return sides - _share(lung, abs(y) < 1, abs(x) < 0.15)

    def back(y: Values) -> float:
        """A vertebra keeps the lungs apart, and has muscle behind it."""
        return (
            _share(bone, (y > 0.45) & (y < 1.2), abs(x) < 0.2)
            - _share(lung, (y > 0.5) & (y < 1), abs(x) < 0.12)
            + _share(tissue, (y > 1) & (y < 1.5), abs(x) < 0.3) / 2
        )

    return flanks(lung, y, x) - flanks(lung.T, x, y), back(y) - back(-y)


def _across(counts: Values) -> Values:
    """For each row or column, a coordinate that runs from -1 to 1 across the lungs."""
    first, last = np.cumsum(counts).searchsorted(counts.sum() * np.array([0.01, 0.99]))
    coordinates: Values = (2 * np.arange(len(counts)) - first - last) / (last - first + 1)
    return coordinates


def _share(mask: Values, rows: Values, columns: Values) -> float:
    region = mask[rows][:, columns]
    return np.count_nonzero(region) / max(region.size, 1)
