"""What training minimises."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.protocol import HEALTHY
from covidnets.training.data.examples import Targets
from covidnets.training.recipes import Recipe

# An ensemble that is imitated counts this much, and the labels the rest.
_TEACHER_SHARE = 0.7


def loss_of(
    logits: Tensor,
    opacity: Tensor | None,
    targets: Targets,
    classes: Sequence[str],
    recipe: Recipe,
    progress: float = 1,
) -> Tensor:
    """`logits` is [views * slices, classes], and `opacity` [views * slices]."""
    views = torch.split(logits.log_softmax(1), len(targets.classes))
    loss = torch.stack([_class_error(logs, targets, classes, recipe) for logs in views]).mean()
    if len(views) > 1:
        # An untrained network agrees with itself most cheaply by calling everything healthy.
        loss = loss + progress * recipe.consistency * _disagreement(*views)
    if opacity is not None:
        error = _opacity_error(opacity.view(len(views), -1), targets.opacity)
        loss = loss + recipe.opacity_weight * error
    return loss


def _disagreement(first: Tensor, second: Tensor) -> Tensor:
    """The Kullback-Leibler divergence of log probabilities, averaged over both directions."""
    return ((first.exp() - second.exp()) * (first - second)).sum(1).mean() / 2


def _class_error(logs: Tensor, targets: Targets, classes: Sequence[str], recipe: Recipe) -> Tensor:
    right = targets.classes
    if recipe.bag_size > 1 and HEALTHY in classes:
        right = _right_in_bags(logs.detach(), targets, classes.index(HEALTHY))
    likelihood = logs.masked_fill(~right, -torch.inf).logsumexp(1)
    likelihood = likelihood.lerp(logs.mean(1), recipe.label_smoothing)
    taught = targets.taught
    likelihood = likelihood.lerp((taught * logs).sum(1), _TEACHER_SHARE * taught.sum(1))
    return -likelihood.mean()


def _right_in_bags(logs: Tensor, targets: Targets, healthy: int) -> Tensor:
    """A patient's label says what some of their slices show. The rest may be clear.

    So only an ill patient's least healthy slice in the batch must show the disease. Of a patient
    who may be healthy, only the healthiest slice must be clear.
    """
    bags, health = targets.bags, logs[:, healthy]
    may_be_healthy = targets.classes[:, healthy]
    mates = (bags[:, None] == bags) & (bags >= 0)
    evidence = torch.where(may_be_healthy, health, -health)
    # A slice that the batch's end parts from its mates has nothing to be compared with.
    picked = (mates.sum(1) > 1) & ~(mates & (evidence > evidence[:, None])).any(1)
    clear = torch.arange(logs.shape[1], device=logs.device) == healthy
    right = targets.classes | (clear & ((bags >= 0) & ~picked)[:, None])
    return torch.where((picked & may_be_healthy)[:, None], clear, right)


def _opacity_error(found: Tensor, wanted: Tensor) -> Tensor:
    # Answers are clipped, so less than none is no error on a clear slice.
    error = torch.where(wanted == 0, found.relu(), found) - wanted.nan_to_num()
    error = error * wanted.isfinite()
    return F.smooth_l1_loss(error, torch.zeros_like(error), beta=0.02)
