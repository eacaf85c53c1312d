"""The opacity output's final fit."""

import numpy as np
import pytest

from covidnets.training.opacity import fit_line


@pytest.fixture
def slices():
    random = np.random.default_rng(0)
    features = random.normal(size=(2000, 6))
    # A trunk has many features that say the same.
    return features.repeat(20, 1), features @ [0.1, -0.1, 0.05, 0, 0, 0] + 0.5, random


def error(features, wanted, truth):
    slopes, offset = fit_line(features, wanted)
    return np.abs((features @ slopes + offset).clip(0) - truth).mean()


def test_a_few_wild_estimates_do_not_move_the_fit(slices):
    features, truth, random = slices
    wild = np.where(random.random(len(truth)) < 0.1, 1, truth)
    assert np.abs(wild - truth).mean() > 0.045
    assert error(features, wild, truth) < error(features, truth, truth) + 0.015


def test_less_than_none_is_no_error_on_a_clear_slice(slices):
    features, truth, _ = slices
    clipped = (truth - 0.5).clip(0)
    plain = np.linalg.lstsq(np.c_[features, np.ones(len(truth))], clipped, rcond=None)[0]
    plain_error = np.abs((features @ plain[:-1] + plain[-1]).clip(0) - clipped).mean()
    assert error(features, clipped, clipped) < 0.8 * plain_error
