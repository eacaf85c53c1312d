"""The study rule: one verdict from the records of a study's slices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from covidnets.errors import BadInputError
from covidnets.probability import softmax
from covidnets.protocol import UNCERTAIN, ModelInfo, SliceRecord, Verdict

Floats = NDArray[np.float64]

HEALTHY = "healthy"
# Disease may show in only this share of the lung, so that share decides whether there is any.
DECIDING_SHARE = 0.2
# The thickest slices in use. Thinner ones are averaged over it, so their noise adds no evidence.
SLAB_MM = 10.0
# A slice counts in full from this share of aerated lung. Slivers at the top and base count less.
_FULL_LUNG = 0.3
_KEY_SLICES = 4


@dataclass(frozen=True)
class Slices:
    """One row per classified slice."""

    probabilities: Floats  # [slices, members, classes]
    novelty: Floats
    lung: Floats
    positions: Floats  # NaN for pictures

    def __getitem__(self, rows: NDArray[np.intp]) -> "Slices":
        return Slices(*(column[rows] for column in vars(self).values()))

    @property
    def weights(self) -> Floats:
        return np.clip(self.lung / _FULL_LUNG, 0.01, 1)


@dataclass(frozen=True)
class StudyRule:
    """What `covidnets calibrate` fits. The defaults leave probabilities as they are."""

    scale: float = 1.0
    bias: tuple[float, ...] = (0.0,)
    min_confidence: float = 0.5
    max_disagreement: float = 0.5
    max_novelty: float | None = None

    def calibrated(self, pooled: Floats) -> Floats:
        return softmax(self.scale * log_of(pooled) + self.bias)


@dataclass(frozen=True)
class Evidence:
    pooled: Floats
    # The most probability that any two networks place differently.
    disagreement: float
    novelty: float


def log_of(probabilities: Floats) -> Floats:
    return np.asarray(np.log(probabilities.clip(1e-6)))


def weigh(slices: Slices, classes: Sequence[str]) -> Evidence:
    probabilities, weights = slices.probabilities, slices.weights
    if not np.isnan(slices.positions).any():
        weights = weights * _lengths(slices.positions)
        probabilities = _slab_means(probabilities, slices.positions, weights)
    members = np.stack([_pool(member, weights, classes) for member in probabilities.swapaxes(0, 1)])
    return Evidence(
        pooled=_pool(probabilities.mean(1), weights, classes),
        disagreement=float(np.abs(members - members[:, None]).sum(-1).max() / 2),
        novelty=float(np.average(slices.novelty, weights=weights)),
    )


def doubts(evidence: Evidence, rule: StudyRule) -> tuple[str, ...]:
    found = {
        "the evidence is weak": rule.calibrated(evidence.pooled).max() < rule.min_confidence,
        "the networks disagree": evidence.disagreement > rule.max_disagreement,
        "the scan is unlike the training data": evidence.novelty > (rule.max_novelty or np.inf),
    }
    return tuple(doubt for doubt, holds in found.items() if holds)


def decide(records: Sequence[SliceRecord], model: ModelInfo, rule: StudyRule) -> Verdict:
    rows = [row for row, record in enumerate(records) if record.status == "ok"]
    used = [records[row] for row in rows]
    if not used:
        raise BadInputError("none of the study's slices was classified")
    if len({(record.study, record.series) for record in used}) > 1:
        raise BadInputError("the records come from more than one series")
    shape = [len(model.classes)] * len(model.members)
    if any([len(row) for row in record.member_probabilities] != shape for record in used):
        raise BadInputError("a record's member_probabilities do not fit the model that it names")

    slices = Slices(
        np.array([record.member_probabilities for record in used]),
        np.array([record.novelty or 0 for record in used], float),
        np.array([record.lung for record in used]),
        np.array([record.position for record in used], float),
    )
    evidence = weigh(slices, model.classes)
    calibrated = rule.calibrated(evidence.pooled)
    best = int(calibrated.argmax())
    reasons = doubts(evidence, rule)
    # All the disease may lie in the files that were lost.
    if sum(record.status == "error" for record in records) >= DECIDING_SHARE * len(records):
        reasons += ("too many of its files could not be read",)
    # What decides a healthy verdict is how little its most suspicious slices show.
    share = slices.probabilities.mean(1)[:, best]
    support = slices.weights * (1 - share if model.classes[best] == HEALTHY else share)
    placed = len(np.unique(slices.positions)) > 1 and not np.isnan(slices.positions).any()
    lengths = _lengths(slices.positions) if placed else np.ones(len(used))
    opacities = np.array([record.opacity_percent for record in used], float)
    opacity = float(np.average(opacities, weights=lengths * slices.weights))
    return Verdict(
        label=UNCERTAIN if reasons else model.classes[best],
        probabilities=dict(zip(model.classes, calibrated.round(6).tolist(), strict=True)),
        uncertain_because=reasons,
        key_slices=tuple(rows[index] for index in _strongest(support, slices.positions)),
        classified_slices=len(used),
        calibrated=model.calibration_sha256 is not None,
        model=model.id,
        opacity_percent=None if np.isnan(opacity) else round(opacity, 1),
        length_mm=round(float(lengths.sum()), 1) if placed else None,
    )


def _lengths(positions: Floats) -> Floats:
    """The millimetres that each slice stands for. Copies of one slice share theirs."""
    levels, level_of, copies = np.unique(positions, return_inverse=True, return_counts=True)
    gaps = np.gradient(levels) if len(levels) > 1 else np.ones(1)
    return np.asarray(np.clip(gaps, 0.01, SLAB_MM) / copies)[level_of]


def _slab_means(probabilities: Floats, positions: Floats, weights: Floats) -> Floats:
    order = np.argsort(positions, kind="stable")
    first = np.searchsorted(positions[order], positions - SLAB_MM / 2, "left")
    last = np.searchsorted(positions[order], positions + SLAB_MM / 2, "right")
    totals = np.insert((probabilities * weights[:, None, None])[order].cumsum(0), 0, 0, axis=0)
    sums: Floats = totals[last] - totals[first]
    sums /= np.maximum(sums.sum(-1, keepdims=True), 1e-30)
    return sums


def _pool(probabilities: Floats, weights: Floats, classes: Sequence[str]) -> Floats:
    if HEALTHY not in classes:
        return np.asarray(np.average(probabilities, 0, weights))
    healthy = classes.index(HEALTHY)
    illness = 1 - probabilities[:, healthy]
    order = np.argsort(-illness, kind="stable")
    covered = np.minimum(weights[order].cumsum() / weights.sum(), DECIDING_SHARE)
    ill = np.average(illness[order], weights=np.diff(covered, prepend=0))
    # Which disease it is, is up to all slices that show one; clear slices have almost no say.
    pooled: Floats = (weights * illness**2) @ probabilities + 1e-12
    pooled[healthy] = 0
    pooled *= ill / pooled.sum()
    pooled[healthy] = 1 - ill
    return pooled


def _strongest(support: Floats, positions: Floats) -> list[int]:
    """The slices with most support, no two from one slab."""
    chosen: list[int] = []
    for index in np.lexsort((positions, -support)).tolist():
        if not (np.abs(positions[chosen] - positions[index]) < SLAB_MM).any():
            chosen.append(index)
        if len(chosen) == _KEY_SLICES:
            break
    return chosen
