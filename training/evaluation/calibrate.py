"""Fitting an ensemble's thresholds and calibration on validation patients."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from covidnets.errors import DataError
from covidnets.files import sha256_of
from covidnets.imaging.screen import ScreenLimits, fit_limits, passes
from covidnets.networks.checkpoint import load_ensemble
from covidnets.training.data.examples import Examples, score
from covidnets.verdict.calibration import Calibration, FeatureSpace
from covidnets.verdict.rule import (
    DECIDING_SHARE,
    HEALTHY,
    Floats,
    Slices,
    StudyRule,
    doubts,
    log_of,
    weigh,
)
from covidnets.weights import calibration_name

log = logging.getLogger(__name__)

MAX_UNCERTAIN_SHARE = 0.15
_DIRECTIONS = 16
# A verdict with more than this is never called weak, however good the validation studies are.
_ENOUGH_CONFIDENCE = 0.7
_LEAST_DISAGREEMENT = 0.3
# A scan is unlike the training data this far beyond the oddest validation study.
_NOVELTY_MARGIN = 1.25


def calibrate(paths: Sequence[Path], validation: Examples) -> Path:
    """Write the calibration beside the first checkpoint, where export looks for it."""
    checkpoints = load_ensemble(paths)
    classes = checkpoints[0].classes
    if any(checkpoint.training_slices & validation.digests for checkpoint in checkpoints):
        raise DataError(
            "the networks were trained on these slices: give the fold that was held out"
        )
    log.info("calibrating on %d validation slices", len(validation.labels))
    # Limits wide enough for a few pictures without lung would let anything through.
    with_lung = [each for each in validation.measures if each.lung >= ScreenLimits().lung]
    usual = 2 * len(with_lung) > len(validation.measures)
    limits = fit_limits(with_lung if usual else validation.measures)
    kept = np.array([passes(measures, limits) for measures in validation.measures])
    labels, people = validation.labels.numpy(), validation.people.numpy()
    scores = [score(checkpoint.network, validation.canvases) for checkpoint in checkpoints]
    probabilities = np.stack([each for each, _ in scores], 1)
    spaces, novelties = zip(*(fit_space(features, people) for _, features in scores), strict=True)
    slices = validation.scored(probabilities, np.mean(novelties, 0))

    rows = [own[kept[own]] for own in validation.rows_by_study() if kept[own].any()]
    truth = np.array([labels[own[0]] for own in rows])
    rule = fit_rule([slices[own] for own in rows], truth, classes)

    evidence = [weigh(slices[own], classes) for own in rows]
    uncertain = np.array([bool(doubts(each, rule)) for each in evidence])
    right = np.array([rule.calibrated(each.pooled).argmax() for each in evidence]) == truth
    measured = {
        "slices": len(kept),
        "slices_turned_away": int((~kept).sum()),
        "slices_right": int((kept & (probabilities.mean(1).argmax(1) == labels)).sum()),
        "studies": len(rows),
        "studies_uncertain": int(uncertain.sum()),
        "studies_right": int((right & ~uncertain).sum()),
    }
    weights = [sha256_of(path) for path in paths]
    path = paths[0].with_name(calibration_name(weights))
    Calibration(limits, rule, dict(zip(weights, spaces, strict=True)), dict(measured)).save(path)
    log.info(
        "wrote %s: %s",
        path,
        ", ".join(f"{n} {key.replace('_', ' ')}" for key, n in measured.items()),
    )
    return path


def fit_space(
    features: NDArray[np.float32], people: NDArray[np.int64]
) -> tuple[FeatureSpace, Floats]:
    """The space of all slices, and each slice's novelty in a space fitted without its person."""

    def space_of(rows: NDArray[np.float32]) -> FeatureSpace:
        mean = rows.mean(0)
        directions = np.linalg.svd(rows - mean, full_matrices=False)[2]
        return FeatureSpace(mean, directions[: min(_DIRECTIONS, len(rows) // 4)], np.ones(1, "f"))

    parts = np.unique(people, return_inverse=True)[1] % 5
    residuals = np.zeros(len(features))
    for part in np.unique(parts):
        own = parts == part
        residuals[own] = space_of(features if own.all() else features[~own]).novelty(features[own])
    typical = max(float(np.median(residuals)), 1e-6)
    return replace(
        space_of(features), typical_residual=np.array([typical], "f")
    ), residuals / typical


def fit_rule(
    studies: Sequence[Slices], truth: NDArray[np.int64], classes: Sequence[str]
) -> StudyRule:
    evidence = [weigh(study, classes) for study in studies]
    pooled = np.array([each.pooled for each in evidence])
    rule = _fit_scaling((pooled, _diluted(studies, truth, classes)), truth)

    # Disagreement may use a third of the allowance of uncertain studies, weak evidence the rest.
    allowance = int(MAX_UNCERTAIN_SHARE * len(truth))
    disagreements = np.array([each.disagreement for each in evidence])
    max_disagreement = max(np.sort(disagreements)[-1 - allowance // 3], _LEAST_DISAGREEMENT)
    agreed = disagreements <= max_disagreement
    confidences = np.sort(rule.calibrated(pooled[agreed]).max(1))
    weakest_kept = confidences[allowance - int((~agreed).sum())]
    # A little room, so that an engine's rounding does not tip the study that sets a limit.
    return replace(
        rule,
        min_confidence=float(min(weakest_kept - 0.005, _ENOUGH_CONFIDENCE)),
        max_disagreement=float(max_disagreement + 0.005),
        max_novelty=_NOVELTY_MARGIN * max(each.novelty for each in evidence),
    )


def _diluted(studies: Sequence[Slices], truth: NDArray[np.int64], classes: Sequence[str]) -> Floats:
    """Each study as part of a full series, whose other slices come from healthy patients.

    The data set's slices were picked to show disease; a scanner's series is not.
    """
    healthy = [
        study for study, label in zip(studies, truth, strict=True) if classes[label] == HEALTHY
    ]
    rng = np.random.default_rng(0)
    pooled = []
    for study, label in zip(studies, truth, strict=True):
        if healthy and classes[label] != HEALTHY:
            clear = healthy[rng.integers(len(healthy))]
            count = round(len(study.lung) * (1 / rng.uniform(DECIDING_SHARE, 0.6) - 1))
            filler = clear[np.arange(count) % len(clear.lung)]
            mixed = map(
                np.concatenate, zip(vars(study).values(), vars(filler).values(), strict=True)
            )
            study = Slices(*mixed)
            study.positions[:] = np.nan
        pooled.append(weigh(study, classes).pooled)
    return np.array(pooled)


def _fit_scaling(versions: Sequence[Floats], truth: NDArray[np.int64]) -> StudyRule:
    """A temperature and a bias per class, pulled towards no change as there are few studies."""
    # Equal weight for each class: the validation fold's mix of classes is nobody's prevalence.
    counts = np.bincount(truth)
    weights = len(truth) / (np.count_nonzero(counts) * counts[truth] * len(versions))

    def rule_of(values: Floats) -> StudyRule:
        return StudyRule(float(np.exp(values[0])), tuple(values[1:].tolist()))

    def loss(values: Floats) -> float:
        found = log_of(rule_of(values).calibrated(np.stack(versions)))
        return float(
            -(weights * found[:, np.arange(len(truth)), truth]).sum() + values @ values / 2
        )

    return rule_of(minimize(loss, np.zeros(1 + versions[0].shape[1])).x)
