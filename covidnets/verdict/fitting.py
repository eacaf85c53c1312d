"""Fitting the study rule to studies whose class is known, from the server's own slice records."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from covidnets.errors import DataError
from covidnets.probability import log_of, softmax
from covidnets.protocol import HEALTHY, UNCERTAIN, ModelInfo, SliceRecord
from covidnets.verdict.coverage import Values, are_placed
from covidnets.verdict.evidence import Evidence, Slices, weigh
from covidnets.verdict.rule import StudyRule, decide, disease_share

MIN_PEOPLE_PER_CLASS = 5
_FOLDS = 5
_FOCUS_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
_CONFIDENCES = (0.5, 0.55, 0.6, 0.65)
_COST_OF_DOUBT = 0.4  # where a wrong verdict costs 1
# The share of a diluted study's slices that are its own.
_OWN_SHARE = 0.3, 0.6
# An ill patient's scan may show nothing. Reaching for those would cost many healthy verdicts, so
# `healthy` counts this much towards their answer.
_UNSEEN_DISEASE = 0.2


@dataclass(frozen=True)
class Case:
    """A study that the networks were not trained on."""

    records: Sequence[SliceRecord]
    # Its class, or all that it may be, such as ("healthy", "other") for "not COVID-19".
    labels: Collection[str]
    person: str
    source: str = ""


@dataclass(frozen=True)
class Fit:
    rule: StudyRule
    # For each case, the label from a rule that was fitted without that case's person.
    held_out_labels: tuple[str, ...]
    # Counts of those labels, for `Calibration.validation`.
    figures: dict[str, float]


@dataclass(frozen=True)
class _Example:
    case: Case
    allowed: tuple[bool, ...]
    evidence: Evidence
    diluted: Evidence


def fit_rule(cases: Sequence[Case], model: ModelInfo) -> Fit:
    """Fit on all cases, and cross-validate by person. Raises DataError if they are too few."""
    usable = [case for case in cases if any(each.status == "ok" for each in case.records)]
    require_enough_people(usable, model.classes)
    examples = _examples(usable, model.classes)
    ordered = sorted(usable, key=lambda case: (sorted(case.labels), case.source, case.person))
    people = dict.fromkeys(case.person for case in ordered)
    fold_of = {person: index % _FOLDS for index, person in enumerate(people)}
    rules = [
        _fit([each for each in examples if fold_of[each.case.person] != fold], model.classes)
        for fold in range(_FOLDS)
    ]
    found = {id(c): decide(c.records, model, rules[fold_of[c.person]]).label for c in usable}
    labels = tuple(found.get(id(case), UNCERTAIN) for case in cases)
    figures: dict[str, float] = {
        "studies": len(cases),
        "studies_uncertain": labels.count(UNCERTAIN),
        "studies_right": sum(x in case.labels for x, case in zip(labels, cases, strict=True)),
    }
    return Fit(_fit(examples, model.classes), labels, figures)


def require_enough_people(cases: Sequence[Case], classes: Sequence[str]) -> None:
    for case in cases:
        if not case.labels or not set(case.labels) <= set(classes):
            raise DataError(f"a study's labels, {case.labels!r}, are not among {classes}")
    counts = {
        name: len({case.person for case in cases if set(case.labels) == {name}}) for name in classes
    }
    if min(counts.values()) < MIN_PEOPLE_PER_CLASS:
        found = ", ".join(f"{count} {name}" for name, count in counts.items())
        raise DataError(
            f"calibrating takes at least {MIN_PEOPLE_PER_CLASS} people of each class, not {found}"
        )


def _examples(cases: Sequence[Case], classes: Sequence[str]) -> list[_Example]:
    """A folder's slices were often picked to show disease, and a scanner's series never are.

    So an ill patient's folder is also fitted with a healthy one's slices mixed in.
    """
    studies = [Slices.of([each for each in case.records if each.status == "ok"]) for case in cases]
    clear = [own for own, case in zip(studies, cases, strict=True) if set(case.labels) == {HEALTHY}]
    random, examples = np.random.default_rng(0), []
    for case, own in zip(cases, studies, strict=True):
        evidence = diluted = weigh(own, classes)
        if clear and HEALTHY not in case.labels and not are_placed(own.positions):
            other = clear[random.integers(len(clear))]
            count = round(len(own.lung) * (1 / random.uniform(*_OWN_SHARE) - 1))
            filler = other[random.integers(len(other.lung), size=count)]
            parts = zip(vars(own).values(), vars(filler).values(), strict=True)
            mixed = Slices(*map(np.concatenate, parts))
            diluted = weigh(replace(mixed, lung=np.append(own.sizes, filler.sizes)), classes)
        allowed = tuple(name in case.labels for name in classes)
        examples.append(_Example(case, allowed, evidence, diluted))
    return examples


def _fit(examples: Sequence[_Example], classes: Sequence[str]) -> StudyRule:
    evidence = [each.evidence for each in examples]
    allowed, weights = np.array([each.allowed for each in examples]), _weights(examples)
    clear = np.array([name == HEALTHY for name in classes])
    credit = np.maximum(allowed, _UNSEEN_DISEASE * clear)
    both = [*evidence, *(each.diluted for each in examples)]
    fits = [
        _fit_scaling(focus_weight, both, np.tile(credit, (2, 1)), np.tile(weights, 2) / 2)
        for focus_weight in _FOCUS_WEIGHTS
    ]
    rule = min(fits, key=lambda fit: fit[1])[0]

    found = rule.calibrated(np.array([rule.blended(each) for each in evidence]))
    wrong = ~allowed[np.arange(len(found)), found.argmax(1)]

    def cost(limit: float) -> float:
        return float(weights @ np.where(found.max(1) < limit, _COST_OF_DOUBT, wrong))

    # The other limits doubt only the oddest few studies, within bounds that no data set can move.
    foci = [each.evidence.focus for each in examples if set(each.case.labels) == {HEALTHY}]
    ill = [each for each in found if classes[each.argmax()] != HEALTHY]
    shares = [disease_share(each, classes) for each in ill]
    return replace(
        rule,
        min_confidence=min(_CONFIDENCES, key=cost),
        max_disagreement=float(np.quantile([e.disagreement for e in evidence], 0.99).clip(0.5)),
        # Other hospitals' ordinary scans are further out than any of these.
        max_novelty=max(1.5 * max(each.novelty for each in evidence), 2.5),
        max_healthy_focus=float(np.quantile(foci or [0], 0.95).clip(0.85, 0.96)),
        min_disease_share=float(np.quantile(shares or [0], 0.05).clip(max=0.8)),
    )


def _weights(examples: Sequence[_Example]) -> Values:
    """Equal for each class, then for its sources, then for their people; the mix is no prevalence.

    They sum to the number of equally weighted studies that would tell as much.
    """
    keys = [(each.allowed, each.case.source, each.case.person) for each in examples]
    studies = Counter(keys)
    people = Counter(key[:2] for key in studies)
    # A source with one or two people does not get a whole source's say.
    weights = np.array([1 / studies[k] / max(people[k[:2]], MIN_PEOPLE_PER_CLASS) for k in keys])
    for allowed in {key[0] for key in keys}:
        rows = np.array([key[0] == allowed for key in keys])
        weights[rows] /= max(weights[rows].sum(), 1) * sum(allowed)
    return np.asarray(weights * weights.sum() / (weights @ weights))


def _fit_scaling(
    focus_weight: float, evidence: Sequence[Evidence], credit: Values, weights: Values
) -> tuple[StudyRule, float]:
    """A temperature and a bias per class, pulled towards no change, and their loss.

    `credit` says how far each class counts as right for each study.
    """
    rule = StudyRule(focus_weight=focus_weight)
    logits = log_of(np.array([rule.blended(each) for each in evidence]))
    count = logits.shape[1]
    # [studies, classes, parameters]: what each parameter adds to each logit.
    slopes = np.dstack([logits, np.tile(np.eye(count), (len(logits), 1, 1))])
    change = np.zeros(1 + count)
    # Newton's method, in short steps. SciPy is not part of a server's installation.
    for _ in range(40):
        found = softmax(logits + slopes @ change)
        wanted = found * credit / (found * credit).sum(1, keepdims=True)
        gradient = np.einsum("s,sc,scp->p", weights, found - wanted, slopes) + change
        centred = slopes - found[:, None] @ slopes
        curvature = np.einsum("s,sc,scp,scq->pq", weights, found, centred, centred)
        step = np.linalg.solve(curvature + np.eye(len(change)), gradient)
        change -= step / max(1, 4 * np.abs(step).max())
    loss = -weights @ log_of((found * credit).sum(1)) + change @ change / 2
    # Networks that do worse than chance get weak verdicts, not inverted ones.
    rule = replace(rule, scale=max(float(1 + change[0]), 0.01), bias=tuple(change[1:].tolist()))
    return rule, float(loss + 2 * (focus_weight - 0.5) ** 2)
