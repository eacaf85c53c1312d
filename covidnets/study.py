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
_KEY_SLICES = 4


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
    return np.log(np.maximum(probabilities, 1e-6))


def weigh(
    probabilities: Floats, novelty: Floats, positions: Floats, classes: Sequence[str]
) -> Evidence:
    """Pool probabilities of shape [slices, members, classes]. Pictures have NaN positions."""
    lengths = np.ones(len(probabilities))
    if not np.isnan(positions).any():
        probabilities, lengths = _slabs(probabilities, positions)
    members = np.stack([_pool(member, lengths, classes) for member in probabilities.swapaxes(0, 1)])
    return Evidence(
        pooled=_pool(probabilities.mean(1), lengths, classes),
        disagreement=float(np.abs(members - members[:, None]).sum(-1).max() / 2),
        novelty=float(np.median(novelty)),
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
    if len({record.series for record in used}) > 1:
        raise BadInputError("the records come from more than one series")
    shape = [len(model.classes)] * len(model.members)
    if any([len(row) for row in record.member_probabilities] != shape for record in used):
        raise BadInputError("a record's member_probabilities do not fit the model that it names")

    probabilities = np.array([record.member_probabilities for record in used])
    positions = np.array([record.position for record in used], float)
    novelty = np.array([record.novelty or 0 for record in used], float)
    evidence = weigh(probabilities, novelty, positions, model.classes)
    calibrated = rule.calibrated(evidence.pooled)
    best = int(calibrated.argmax())
    reasons = doubts(evidence, rule)
    # What decides a healthy verdict is how little its most suspicious slices show.
    support = probabilities.mean(1)[:, best] * (-1 if model.classes[best] == HEALTHY else 1)
    return Verdict(
        label=UNCERTAIN if reasons else model.classes[best],
        probabilities=dict(zip(model.classes, calibrated.round(6).tolist(), strict=True)),
        uncertain_because=reasons,
        key_slices=tuple(rows[index] for index in _strongest(support, positions)),
        classified_slices=len(used),
        calibrated=model.calibration_sha256 is not None,
        model=model.id,
    )


def _slabs(probabilities: Floats, positions: Floats) -> tuple[Floats, Floats]:
    """Each slice's mean over the slab around it, and the length of lung that it stands for."""
    order = np.argsort(positions, kind="stable")
    positions, probabilities = positions[order], probabilities[order]
    levels, level_of, copies = np.unique(positions, return_inverse=True, return_counts=True)
    gaps = np.gradient(levels) if len(levels) > 1 else np.ones(1)
    lengths = (np.minimum(gaps, SLAB_MM) / copies)[level_of]
    first = np.searchsorted(positions, positions - SLAB_MM / 2, "left")
    last = np.searchsorted(positions, positions + SLAB_MM / 2, "right")
    totals = np.insert((probabilities * lengths[:, None, None]).cumsum(0), 0, 0, axis=0)
    sums = totals[last] - totals[first]
    return sums / np.maximum(sums.sum(-1, keepdims=True), 1e-30), lengths


def _pool(probabilities: Floats, lengths: Floats, classes: Sequence[str]) -> Floats:
    if HEALTHY not in classes:
        return np.asarray(np.average(probabilities, 0, lengths))
    healthy = classes.index(HEALTHY)
    illness = 1 - probabilities[:, healthy]
    order = np.argsort(-illness, kind="stable")
    covered = np.minimum(lengths[order].cumsum() / lengths.sum(), DECIDING_SHARE)
    ill = np.average(illness[order], weights=np.diff(covered, prepend=0))
    # Which disease it is, is up to all slices that show one; clear slices have almost no say.
    pooled: Floats = (lengths * illness**2) @ probabilities + 1e-12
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
