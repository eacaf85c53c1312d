"""What each kind of label asks of a network."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from covidnets.training.data.examples import Targets
from covidnets.training.loss import loss_of
from covidnets.training.recipes import RECIPES
from tests.models import CLASSES

PLAIN = replace(RECIPES["default"], label_smoothing=0, opacity_weight=1)
COVID, HEALTHY, NOT_COVID = (True, False, False), (False, True, False), (False, True, True)
SLICES = [[0.6, 0.3, 0.1], [0.1, 0.8, 0.1], [0.2, 0.5, 0.3]]


def loss(shares, right, bags=None, opacity=None, wanted=math.nan, taught=(0, 0, 0), **settings):
    count = len(shares)
    targets = Targets(
        torch.tensor([right] * count),
        torch.tensor(bags or [-1] * count),
        torch.full([count], float(wanted)),
        torch.tensor([taught] * count).float(),
    )
    logits = torch.tensor(shares).log()
    opacity = None if opacity is None else torch.full([count], opacity)
    return float(loss_of(logits, opacity, targets, CLASSES, replace(PLAIN, **settings)))


def cost(*likelihoods):
    return pytest.approx(-math.log(math.prod(likelihoods)) / len(likelihoods))


def test_a_marked_slice_costs_its_cross_entropy():
    plain = F.cross_entropy(torch.tensor(SLICES).log(), torch.zeros(3).long(), label_smoothing=0.1)
    assert loss(SLICES, COVID, label_smoothing=0.1) == pytest.approx(plain)


def test_only_the_most_suspicious_slice_of_a_bag_must_look_ill():
    assert loss(SLICES, COVID, [4, 4, 4]) == cost(0.6, 0.9, 0.7)
    assert loss(SLICES, COVID, [4, 5, 5]) == cost(0.9, 0.9, 0.2)
    assert loss(SLICES, COVID, [4, 4, 4], bag_size=1) == cost(0.6, 0.1, 0.2)


def test_ruling_covid_out_allows_both_other_answers_but_expects_a_clear_slice():
    assert loss(SLICES, NOT_COVID) == cost(0.4, 0.9, 0.8)
    assert loss(SLICES, NOT_COVID, [4, 4, 4]) == cost(0.4, 0.8, 0.8)


@pytest.mark.parametrize(
    ("found", "wanted", "error"),
    [(0.5, 0.2, 0.29), (-0.3, 0, 0), (0.3, 0, 0.29), (9.0, math.nan, 0)],
)
def test_opacity_costs_its_error_where_it_is_known(found, wanted, error):
    extra = loss(SLICES, HEALTHY, opacity=found, wanted=wanted) - loss(SLICES, HEALTHY)
    assert extra == pytest.approx(error, abs=1e-6)


def test_a_teacher_counts_more_than_the_label():
    expected = -0.3 * math.log(0.6) - 0.7 * math.log(0.1)
    assert loss(SLICES[:1], COVID, taught=(0, 0, 1)) == pytest.approx(expected)


def test_two_views_cost_their_mean_and_their_disagreement():
    targets = Targets(torch.tensor([COVID]), torch.tensor([-1]), torch.ones(1), torch.zeros(1, 3))
    logs, recipe = torch.tensor(SLICES[:2]).log(), replace(PLAIN, consistency=3)
    divergence = F.kl_div(logs, logs.flip(0), reduction="batchmean", log_target=True)
    found = loss_of(logs, torch.tensor([1, 0.5]), targets, CLASSES, recipe) - 3 * divergence
    assert float(found) - 0.49 / 2 == cost(0.6, 0.1)
    assert float(loss_of(logs, None, targets, CLASSES, recipe, progress=0)) == cost(0.6, 0.1)
    assert float(loss_of(logs[[0, 0]], None, targets, CLASSES, recipe)) == cost(0.6)
