"""Whether a study shows both whole lungs, which a `healthy` verdict claims to have seen.

A series is judged by its profile of aerated lung along the body: whole lungs swell from nothing
and taper to nothing. A disease that the screen cannot see through, a lost file and a scan that
stops short all leave a step in that profile. docs/verdicts.md lists the checks.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from covidnets.protocol import SliceRecord

Values = NDArray[np.float64]

# Steps up to the first of these are never a gap, and those beyond the second always are.
_GAP_MM = 16.0, 25.0
# Adult lungs are 150 to 300 mm long.
_SHORTEST_LUNG_MM, _LONGEST_LUNG_MM = 120.0, 280.0
# Shares of the study's fullest slice: the lungs may end at a sliver, and are thick in their core.
_SLIVER, _CORE, _STEEPEST_END = 0.25, 0.5, 0.65
_FEWEST_PICTURES, _FEWEST_SLICES = 5, 8
_LEAST_PEAK = 0.1  # of the body's area: less is an apex or a base alone
_UNSEEN_SHARE = 0.15
# The smaller lung has about 0.4 of the air, but the dome of the diaphragm hides one for a while.
_LEAST_BALANCE, _ONE_SIDED, _ONE_SIDED_SHARE = 0.27, 0.12, 0.2

_NO_APEX = "the top of the lungs is missing or holds no air"
_NO_BASE = "the base of the lungs is missing or holds no air"
_GAP = "slices within the lungs are missing or were skipped"
_TOO_LITTLE = "too few slices show lung"
_ONE_LUNG = "much of one lung holds no air"


def column(records: Sequence[SliceRecord], field: str) -> Values:
    """One field of each record, with NaN for None."""
    return np.array([getattr(record, field) for record in records], float)


def are_placed(positions: Values) -> bool:
    """Whether positions order the slices: they may be missing, or all set to one value."""
    return not np.isnan(positions).any() and len(np.unique(positions)) > max(1, len(positions) / 5)


def steps_between(levels: Values) -> tuple[Values, float]:
    """The steps between distinct, sorted positions, and the longest that is no gap."""
    steps = np.diff(levels)
    return steps, float(np.clip(1.5 * np.median(steps), *_GAP_MM))


def missing_lung(records: Sequence[SliceRecord]) -> tuple[str, ...]:
    """Why these records, of which at least one was classified, do not show both whole lungs."""
    seen = [record for record in records if record.status == "ok"]
    unseen = [record for record in records if record.status != "ok"]
    placed = [record for record in seen if record.position is not None]
    if 2 * len(placed) > len(seen) and are_placed(column(placed, "position")):
        found = _along_the_body(placed, [each for each in unseen if each.position is not None])
    else:
        found = _in_any_order(seen, unseen)
    found[_ONE_LUNG] = found.get(_ONE_LUNG) or _is_one_sided(seen)
    return tuple(f"incomplete: {reason}" for reason, holds in found.items() if holds)


def _along_the_body(seen: list[SliceRecord], unseen: list[SliceRecord]) -> dict[str, bool]:
    levels, level_of = np.unique(column(seen, "position"), return_inverse=True)
    lung = np.bincount(level_of, column(seen, "lung").clip(1e-6)) / np.bincount(level_of)
    peak = lung.max()
    lung /= peak
    steps, longest = steps_between(levels)
    # Gas in the neck or bowel may pass for a sliver of lung, far from the rest.
    stretch = np.insert(steps > longest, 0, False).cumsum()
    own = stretch == stretch[lung.argmax()]
    base, apex = np.flatnonzero(own)[[0, -1]]
    length = levels[apex] - levels[base]
    refused = np.setdiff1d(column(unseen, "position"), levels)
    screened = [record for record in unseen if record.balance is not None]

    def stops_short(end: int, direction: int) -> bool:
        beyond = direction * (column(screened, "position") - levels[end])
        following = np.flatnonzero((beyond > 0) & (beyond <= longest))
        # Lung goes from its fullest to nothing in about 50 mm. Unless the next slice shows that it
        # did, only half of that is taken on trust.
        allowed = _SLIVER + min(float(np.median(steps)), longest) / (50 if len(following) else 100)
        if len(following) and (after := screened[following[beyond[following].argmin()]]).balance:
            # The screen may skip the crescents of lung round the diaphragm.
            allowed += min(after.lung / peak, _SLIVER)
        return bool(lung[end] > min(allowed, _STEEPEST_END) and length < _LONGEST_LUNG_MM)

    core = levels[lung >= _CORE]
    every = np.union1d(levels, refused)
    hidden = np.gradient(every)[np.isin(every, refused) & (every > core[0]) & (every < core[-1])]
    if (lung[~own] > _SLIVER).any() or hidden.sum() > _GAP_MM[0]:
        return {_GAP: True}
    if length < _SHORTEST_LUNG_MM:
        return {_TOO_LITTLE: True}
    # Above the fullest slice there is no diaphragm to hide a lung, so an upper lobe has no air.
    balance = np.bincount(level_of, column(seen, "balance")) / np.bincount(level_of)
    lone = (levels > levels[lung.argmax()]) & (lung > _SLIVER) & (balance < _ONE_SIDED)
    return {
        _NO_APEX: stops_short(apex, 1),
        _NO_BASE: stops_short(base, -1),
        _ONE_LUNG: bool(np.gradient(levels)[lone].sum() > _GAP_MM[1]),
    }


def _in_any_order(seen: list[SliceRecord], unseen: list[SliceRecord]) -> dict[str, bool]:
    """Pictures are a sample that somebody chose. A scanner's series must still show both ends."""
    lung = column(seen, "lung").clip(1e-6)
    peak = lung.max()
    # Pictures without lung belong to a scan only if others show the lungs tapering towards them.
    least_lung = _CORE * peak if lung.min() < 0.6 * peak else 0
    hidden = sum(
        each.status == "error" or (each.balance is not None and each.lung >= least_lung)
        for each in unseen
    )
    # Copies of one picture measure alike.
    distinct = {
        (each.lung, each.balance, each.crop) if each.crop else row for row, each in enumerate(seen)
    }
    is_series = all(each.crop and (each.thickness or each.position is not None) for each in seen)
    if len(distinct) < (_FEWEST_SLICES if is_series else _FEWEST_PICTURES) or peak < _LEAST_PEAK:
        return {_TOO_LITTLE: True}
    found = {_GAP: hidden > _UNSEEN_SHARE * (hidden + len(seen))}
    if is_series:
        # Towards the apex the lungs draw together. Towards the base they thin out, but stay apart.
        widths = np.array([each.crop[3] for each in seen if each.crop])
        thin, widths = (lung > 0.15 * peak) & (lung < 0.7 * peak), widths / widths[lung.argmax()]
        found[_NO_APEX] = not (thin & (widths < 0.78)).any()
        found[_NO_BASE] = not (thin & (widths > 0.93)).any()
    return found


def _is_one_sided(seen: list[SliceRecord]) -> bool:
    measured = [record for record in seen if record.balance is not None]
    if not measured:
        return False
    balance, lung = column(measured, "balance"), column(measured, "lung").clip(1e-6)
    mean, one_sided = np.stack([balance, balance < _ONE_SIDED]) @ lung / lung.sum()
    return bool(mean < _LEAST_BALANCE or one_sided > _ONE_SIDED_SHARE)
