"""The paper's metrics, with calibration and intervals that it lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[np.float64]
Integers = NDArray[np.int64]

# The answer for a refused slice or an uncertain study, which counts as wrong.
NO_ANSWER = -1
PER_CLASS = ("precision", "sensitivity", "specificity", "f1", "auc")
_CALIBRATION_BINS = 15
_RESAMPLES = 1000


@dataclass(frozen=True)
class Answers:
    """One row per slice or per study. A row without probabilities has equal ones."""

    truth: Integers
    predicted: Integers
    probabilities: Shares
    people: NDArray[Any]

    def __getitem__(self, rows: NDArray[Any]) -> "Answers":
        return Answers(*(column[rows] for column in vars(self).values()))


def confusion(answers: Answers) -> Integers:
    """Rows are true classes, columns predicted ones, and the last column is no answer."""
    classes = answers.probabilities.shape[1]
    matrix = np.zeros((classes, classes + 1), np.int64)
    np.add.at(matrix, (answers.truth, answers.predicted), 1)
    return matrix


def roc(positive: NDArray[np.bool_], scores: Shares) -> tuple[Shares, Shares]:
    """False and true positive rates, with one point for each distinct score."""
    order = np.argsort(-scores)
    ends = np.append(np.diff(scores[order]) != 0, True)
    false, true = (np.append(0, np.cumsum(kind[order])[ends]) for kind in (~positive, positive))
    return _ratio(false, false[-1]), _ratio(true, true[-1])


def per_class(answers: Answers) -> dict[str, Shares]:
    """NaN where a class is absent, so that its metrics stay out of the macro averages."""
    matrix = confusion(answers)
    hits, actual, called = matrix.diagonal(), matrix.sum(1), matrix.sum(0)[:-1]
    others = matrix.sum() - actual
    # No answer is no true negative either.
    cleared = others - (called - hits) - (matrix[:, -1].sum() - matrix[:, -1])
    curves = [roc(answers.truth == c, scores) for c, scores in enumerate(answers.probabilities.T)]
    found = {
        "precision": np.nan_to_num(_ratio(hits, called)),
        "sensitivity": _ratio(hits, actual),
        "specificity": _ratio(cleared, others),
        "f1": _ratio(2 * hits, actual + called),
        "auc": np.array([np.diff(false) @ (true[1:] + true[:-1]) / 2 for false, true in curves]),
    }
    return {name: np.where(actual > 0, values, np.nan) for name, values in found.items()}


def calibration_error(answers: Answers) -> float:
    """The expected gap between confidence and accuracy, over equal-width bins of confidence."""
    given = answers[answers.predicted != NO_ANSWER]
    confidence = given.probabilities.max(1)
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    gaps = np.bincount(bins, confidence - (given.predicted == given.truth))
    return float(_ratio(np.abs(gaps).sum(), len(confidence)))


def headline(answers: Answers) -> dict[str, float]:
    macro = {
        name: float(_ratio(np.nansum(values), np.isfinite(values).sum()))
        for name, values in per_class(answers).items()
    }
    accuracy = float(np.mean(answers.predicted == answers.truth))
    return {"accuracy": accuracy, **macro, "calibration_error": calibration_error(answers)}


def intervals(answers: Answers) -> dict[str, list[float]]:
    """95% intervals from resampling people, since one person's slices are not independent."""
    rows = [np.flatnonzero(answers.people == person) for person in np.unique(answers.people)]
    draws = np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, len(rows)))
    samples = [headline(answers[np.concatenate([rows[i] for i in draw])]) for draw in draws]
    columns = {name: np.array([sample[name] for sample in samples]) for name in samples[0]}
    return {
        name: np.nanpercentile(values, [2.5, 97.5]).tolist()
        for name, values in columns.items()
        if np.isfinite(values).any()
    }


def summarise(answers: Answers, classes: Sequence[str]) -> dict[str, Any]:
    found = per_class(answers)
    return {
        "count": len(answers.truth),
        "right": int(np.sum(answers.predicted == answers.truth)),
        "unanswered": int(np.sum(answers.predicted == NO_ANSWER)),
        **headline(answers),
        "intervals": intervals(answers),
        "per_class": {
            label: {name: float(found[name][index]) for name in PER_CLASS}
            for index, label in enumerate(classes)
        },
        "confusion": confusion(answers).tolist(),
    }


def _ratio(part: Any, whole: Any) -> Shares:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.divide(part, whole, dtype=np.float64))
