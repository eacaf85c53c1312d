"""Fitting an ensemble's thresholds and calibration on validation patients."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covidnets.errors import DataError
from covidnets.files import sha256_of
from covidnets.imaging.screen import ScreenLimits, fit_limits, passes
from covidnets.networks.checkpoint import load_ensemble
from covidnets.training.data.examples import Examples
from covidnets.training.data.labels import classes_allowed
from covidnets.training.evaluation.records import model_of, records_of
from covidnets.training.scoring import score
from covidnets.verdict.calibration import Calibration, FeatureSpace
from covidnets.verdict.fitting import Case, fit_rule
from covidnets.weights import calibration_name

log = logging.getLogger(__name__)

_DIRECTIONS = 16
# Every data set holds a few pictures that are rightly turned away. Past this, the screen is wrong.
_MOST_TURNED_AWAY = 0.05


def calibration_path(checkpoints: Sequence[Path]) -> Path:
    """Beside the first checkpoint, where export looks for it."""
    return checkpoints[0].with_name(calibration_name(map(sha256_of, checkpoints)))


def calibrate(paths: Sequence[Path], validation: Examples) -> Calibration:
    checkpoints = load_ensemble(paths)
    classes = checkpoints[0].classes
    if any(checkpoint.training_slices & validation.digests for checkpoint in checkpoints):
        raise DataError(
            "the networks were trained on these slices: give the fold that was held out"
        )
    log.info("calibrating on %d validation slices", len(validation))
    scores = [score(each.network, validation.canvases, exact=True) for each in checkpoints]
    fitted = [fit_space(each.features, validation.people) for each in scores]
    spaces, novelties = zip(*fitted, strict=True)
    limits = _screen_limits(validation)
    members = np.stack([each.probabilities for each in scores], 1)
    records = records_of(validation, members, limits, np.mean(novelties, 0))
    cases = [
        Case(
            [records[row] for row in rows],
            classes_allowed(entry.folder.label, classes),
            entry.who,
            entry.folder.source,
        )
        for entry, rows in zip(validation.entries, validation.rows_by_study(), strict=True)
    ]
    fit = fit_rule(cases, model_of(classes, len(paths)))
    figures = (f"{count} {name.replace('_', ' ')}" for name, count in fit.figures.items())
    log.info("cross-validated: %s", ", ".join(figures))
    by_weights = dict(zip(map(sha256_of, paths), spaces, strict=True))
    return Calibration(limits, fit.rule, by_weights, fit.figures)


def _screen_limits(validation: Examples) -> ScreenLimits:
    """The usual ones, unless they would turn away this data set's ordinary slices."""
    usual, measures = ScreenLimits(), [each.measures for each in validation.prepared]
    # Limits wide enough for a few pictures without lung would let anything through.
    with_lung = [each for each in measures if each.lung >= usual.lung]
    ordinary = with_lung if 2 * len(with_lung) > len(measures) else measures
    turned_away = np.mean([not passes(each, usual) for each in ordinary])
    return fit_limits(ordinary) if turned_away > _MOST_TURNED_AWAY else usual


def fit_space(
    features: NDArray[np.float32], people: NDArray[np.int64]
) -> tuple[FeatureSpace, NDArray[np.float64]]:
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
