"""Fitting the opacity output afresh, to the finished trunk and to slices as they are served.

During training it chases features that move, on slices whose shape and window are changed, and
ends several points too low.
"""

import numpy as np
import torch

from covidnets.networks.architectures import Network
from covidnets.training.data.examples import Examples
from covidnets.training.scoring import score
from covidnets.verdict.coverage import Values

# The most slices with and without opacity that are used, to bound the time it takes.
_OPAQUE, _CLEAR = 1500, 500
# Relative to a feature's mean variance. Large weights would also magnify an engine's rounding.
_RIDGE = 0.01
# Errors count by their square up to this, and by their size beyond.
_SMALL_ERROR = 0.04


@torch.no_grad()
def refit_opacity(network: Network, training: Examples) -> None:
    if network.opacity is None:
        return
    wanted = training.targets.opacity.numpy()
    kinds = (np.flatnonzero(wanted > 0), _OPAQUE), (np.flatnonzero(wanted == 0), _CLEAR)
    random = np.random.default_rng(0)
    rows = np.concatenate([random.permutation(found)[:most] for found, most in kinds])
    features = score(network, training.canvases[rows]).features
    slopes, offset = fit_line(features.astype(float), wanted[rows].astype(float))
    network.opacity.weight[0] = torch.from_numpy(slopes)
    network.opacity.bias[0] = offset


def fit_line(features: Values, wanted: Values) -> tuple[Values, float]:
    """Robust ridge regression by reweighting, for answers that will be clipped at zero."""
    ridge = (_RIDGE * len(features) * features.var(0).mean() + 1e-9) * np.eye(features.shape[1])
    weights, goal = np.ones(len(wanted)), wanted
    for _ in range(10):
        mean, level = np.average(features, 0, weights), np.average(goal, 0, weights)
        centred = features - mean
        weighted = centred.T * weights
        slopes = np.linalg.solve(weighted @ centred + ridge, weighted @ (goal - level))
        found = centred @ slopes + level
        goal = np.where(wanted == 0, found.clip(max=0), wanted)
        weights = _SMALL_ERROR / np.abs(found - goal).clip(_SMALL_ERROR)
    return slopes, float(level - mean @ slopes)
