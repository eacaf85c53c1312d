"""The study rule: one verdict from the records of a study's slices, in any order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covidnets.errors import BadInputError
from covidnets.probability import log_of, softmax
from covidnets.protocol import HEALTHY, UNCERTAIN, ModelInfo, SliceRecord, Verdict
from covidnets.verdict.coverage import Values, are_placed, column, missing_lung
from covidnets.verdict.evidence import DECIDING_SHARE, SLAB_MM, Evidence, Slices, weigh

_KEY_SLICES = 4
# Clear lungs read under 2%. On unfamiliar scans, the opacity output sees what the classes may miss.
_MAX_HEALTHY_OPACITY = 10.0


@dataclass(frozen=True)
class StudyRule:
    """What `covidnets calibrate` fits. The defaults leave probabilities as they are."""

    scale: float = 1.0
    bias: tuple[float, ...] = (0.0,)
    min_confidence: float = 0.5
    max_disagreement: float = 0.5
    max_novelty: float | None = None
    # How far the worst run of slices counts, against the worst fifth of the lung.
    focus_weight: float = 0.0
    max_healthy_focus: float = 0.85
    # Of the chance of any disease, the least that the leading one must have to be named.
    min_disease_share: float = 0.0

    def blended(self, evidence: Evidence) -> Values:
        return evidence.pooled + self.focus_weight * (evidence.focused - evidence.pooled)

    def calibrated(self, blended: Values) -> Values:
        return softmax(self.scale * log_of(blended) + self.bias)


def disease_share(probabilities: Values, classes: Sequence[str]) -> float:
    ill = probabilities[np.array(classes) != HEALTHY]
    return float(ill.max() / max(ill.sum(), 1e-30))


def doubts(evidence: Evidence, rule: StudyRule) -> tuple[str, ...]:
    confidence = rule.calibrated(rule.blended(evidence)).max()
    found = {
        "the evidence is weak": confidence < rule.min_confidence,
        "the networks disagree": evidence.disagreement > rule.max_disagreement,
        "the scan is unlike the training data": evidence.novelty > (rule.max_novelty or np.inf),
    }
    return tuple(doubt for doubt, holds in found.items() if holds)


def decide(records: Sequence[SliceRecord], model: ModelInfo, rule: StudyRule) -> Verdict:
    """`records` are all of one study's, with those of its skipped and unreadable files."""
    rows = [row for row, record in enumerate(records) if record.status == "ok"]
    used = [records[row] for row in rows]
    _check(used, model)
    slices = Slices.of(used)
    evidence = weigh(slices, model.classes)
    probabilities = rule.calibrated(rule.blended(evidence))
    best = int(probabilities.argmax())
    support = slices.probabilities.mean(1)[:, best]

    opacity = np.average(column(used, "opacity_percent"), weights=slices.sizes * slices.lengths)
    reasons, missing = doubts(evidence, rule), missing_lung(records)
    errors = sum(record.status == "error" for record in records)
    if mostly_lost := errors >= DECIDING_SHARE * (errors + len(used)):
        reasons += ("too many of its files could not be read",)
    if model.classes[best] == HEALTHY:
        reasons += missing
        if evidence.focus > rule.max_healthy_focus:
            reasons += ("a few slices clearly show disease",)
        if opacity > _MAX_HEALTHY_OPACITY:
            reasons += ("too much of the lung is opaque",)
        # What decides a healthy verdict is how little its most suspicious slices show.
        support = 1 - support
    elif disease_share(probabilities, model.classes) < rule.min_disease_share:
        reasons += ("it shows disease, but not clearly which",)

    placed = are_placed(slices.positions)
    length = float((slices.lengths if placed else column(used, "thickness")).sum())
    key_slices = _strongest(slices.weights * support, slices.positions if placed else None)
    return Verdict(
        label=UNCERTAIN if reasons else model.classes[best],
        probabilities=dict(zip(model.classes, probabilities.round(6).tolist(), strict=True)),
        uncertain_because=reasons,
        key_slices=tuple(rows[index] for index in key_slices),
        classified_slices=len(used),
        calibrated=model.calibration_sha256 is not None,
        model=model.id,
        opacity_percent=None if np.isnan(opacity) else round(float(opacity), 1),
        length_mm=None if np.isnan(length) else round(length, 1),
        complete=not (missing or mostly_lost),
    )


def _check(used: Sequence[SliceRecord], model: ModelInfo) -> None:
    if not used:
        raise BadInputError("none of the study's slices was classified")
    if len({(record.study, record.series) for record in used}) > 1:
        raise BadInputError("the records come from more than one series")
    shape = [len(model.classes)] * len(model.members)
    if any([len(row) for row in record.member_probabilities] != shape for record in used):
        raise BadInputError("a record's member_probabilities do not fit the model that it names")


def _strongest(support: Values, positions: Values | None) -> list[int]:
    """The slices with most support, no two from one slab."""
    if positions is None:
        positions = np.arange(len(support)) * SLAB_MM
    chosen: list[int] = []
    for index in np.lexsort((positions, -support)).tolist():
        if not (np.abs(positions[chosen] - positions[index]) < SLAB_MM).any():
            chosen.append(index)
        if len(chosen) == _KEY_SLICES:
            break
    return chosen
