"""Pooling the slices of a study into the few numbers that its verdict rests on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from covidnets.protocol import HEALTHY, SliceRecord
from covidnets.verdict.coverage import Values, are_placed, column, steps_between

# Disease may show in only this share of the lung, so that share decides whether there is any.
DECIDING_SHARE = 0.2
# The thickest slices in use. Thinner ones are averaged over it, so their noise adds no evidence.
SLAB_MM = 10.0
# The least that counts as a focus of disease, and its share of slices that have no positions.
_FOCUS_SLICES, _FOCUS_MM, _FOCUS_SHARE = 3, 15.0, 0.08
# A focus that short is enough to doubt `healthy`. Naming a disease takes a longer run: the rule
# is fitted on thick slices, and on thin ones a single false finding would fill the focus.
_RUN_MM = 24.0
# A slice counts in full from this share of the study's fullest. Slivers count less.
_FULL_LUNG = 0.4


@dataclass(frozen=True)
class Slices:
    """One row per classified slice."""

    probabilities: Values  # [slices, members, classes]
    novelty: Values
    lung: Values
    positions: Values  # NaN for pictures

    @classmethod
    def of(cls, records: Sequence[SliceRecord]) -> "Slices":
        return cls(
            np.array([record.member_probabilities for record in records], float),
            np.nan_to_num(column(records, "novelty")),
            column(records, "lung"),
            column(records, "position"),
        )

    def __getitem__(self, rows: NDArray[np.intp]) -> "Slices":
        return Slices(*(values[rows] for values in vars(self).values()))

    @property
    def sizes(self) -> Values:
        """The lung on each slice, as a share of the fullest. A dip between two is airless lung."""
        lung = self.lung.clip(1e-6)
        if are_placed(self.positions):
            order = np.lexsort((lung, self.positions))
            rising, falling = (np.maximum.accumulate(lung[order[::way]]) for way in (1, -1))
            lung[order] = np.minimum(rising, falling[::-1])
        return np.asarray(lung / lung.max())

    @property
    def weights(self) -> Values:
        return np.clip(self.sizes / _FULL_LUNG, 0.01, 1)

    @property
    def lengths(self) -> Values:
        """The millimetres that each slice stands for, or ones. Copies of a slice share theirs."""
        if not are_placed(self.positions):
            return np.ones(len(self.lung))
        levels, level_of, copies = np.unique(
            self.positions, return_inverse=True, return_counts=True
        )
        steps, longest = steps_between(levels)
        steps[steps > longest] = min(np.median(steps), SLAB_MM)
        steps = np.pad(steps, 1, "edge")
        return np.asarray((steps[1:] + steps[:-1]) / 2 / copies)[level_of]


@dataclass(frozen=True)
class Evidence:
    # Probabilities, with the chance of disease taken from the least healthy fifth of the lung.
    pooled: Values
    # The same, with it taken from the least healthy short run of slices.
    focused: Values
    # The chance of disease in the least healthy focus, which may be shorter than that run.
    focus: float
    # The most probability that any two networks place differently.
    disagreement: float
    novelty: float


def weigh(slices: Slices, classes: Sequence[str]) -> Evidence:
    probabilities, weights = slices.probabilities, slices.weights * slices.lengths
    if are_placed(slices.positions):
        probabilities = _slab_means(slices)
    members = np.stack([_pool(member, weights, classes) for member in probabilities.swapaxes(0, 1)])
    pooled = _pool(probabilities.mean(1), weights, classes)
    focused, focus = pooled, 0.0
    if HEALTHY in classes:
        healthy = classes.index(HEALTHY)
        illness = 1 - slices.probabilities.mean(1)[:, healthy]
        focus, run = (_worst_run(slices, illness, length) for length in (_FOCUS_MM, _RUN_MM))
        focused = _pool(probabilities.mean(1), weights, classes, max(run, 1 - pooled[healthy]))
    return Evidence(
        pooled,
        focused,
        focus,
        disagreement=float(np.abs(members - members[:, None]).sum(-1).max() / 2),
        novelty=float(np.average(slices.novelty, weights=weights)),
    )


def _slab_means(slices: Slices) -> Values:
    """Each slice's probabilities, averaged over the slab round it."""
    _, level_of = np.unique(slices.positions, return_inverse=True)
    edges = np.insert(np.bincount(level_of, slices.lengths).cumsum(), 0, 0)
    middles = (edges[1:] + edges[:-1])[level_of] / 2

    def over_slab(values: Values) -> Values:
        totals = np.insert(np.bincount(level_of, values).cumsum(), 0, 0)
        low, high = np.interp([middles - SLAB_MM / 2, middles + SLAB_MM / 2], edges, totals)
        return np.asarray(high - low)

    weighted = slices.probabilities * (slices.weights * slices.lengths)[:, None, None]
    sums = np.apply_along_axis(over_slab, 0, weighted)
    return np.asarray(sums / np.maximum(sums.sum(-1, keepdims=True), 1e-30))


def _pool(
    probabilities: Values, weights: Values, classes: Sequence[str], ill: float | None = None
) -> Values:
    if HEALTHY not in classes:
        return np.asarray(np.average(probabilities, 0, weights))
    healthy = classes.index(HEALTHY)
    illness = 1 - probabilities[:, healthy]
    if ill is None:
        order = np.argsort(-illness, kind="stable")
        covered = np.minimum(weights[order].cumsum() / weights.sum(), DECIDING_SHARE)
        ill = float(np.average(illness[order], weights=np.diff(covered, prepend=0)))
    # Which disease it is, is up to all slices that show one; clear slices have almost no say.
    pooled: Values = (weights * illness**2) @ probabilities + 1e-12
    pooled[healthy] = 0
    pooled *= ill / pooled.sum()
    pooled[healthy] = 1 - ill
    return pooled


def _worst_run(slices: Slices, illness: Values, millimetres: float) -> float:
    """The highest mean over a few slices in a row, which scattered false alarms do not reach."""
    # Lesions favour the bases, so only the thinnest slivers are held back.
    illness = illness * np.minimum(2.5 * slices.weights, 1)
    if are_placed(slices.positions):
        levels, level_of = np.unique(slices.positions, return_inverse=True)
        illness = np.bincount(level_of, illness) / np.bincount(level_of)
        count = round(millimetres / max(np.median(np.diff(levels)), 0.01))
    else:
        illness, count = np.sort(illness), round(_FOCUS_SHARE * len(illness))
    count = min(max(count, _FOCUS_SLICES), len(illness))
    totals = np.insert(illness.cumsum(), 0, 0)
    return float(np.clip((totals[count:] - totals[:-count]).max() / count, 0, 1))
