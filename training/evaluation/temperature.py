"""Making a trained network as confident as it is right."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from covidnets.networks.architectures import Network
from covidnets.probability import softmax
from covidnets.protocol import HEALTHY
from covidnets.training.data.examples import Examples
from covidnets.training.scoring import score


def fit_temperature(network: Network, validation: Examples) -> float:
    """Divide the logits, inside the classifier, by the temperature that suits `validation`.

    No label changes, and every engine then gives the same calibrated probabilities.
    """
    logs = np.log(score(network, validation.canvases).probabilities.clip(1e-12))
    right = validation.targets.classes.numpy().copy()
    if HEALTHY in validation.classes:
        # Whether an unmarked slice is clear is not known, so neither answer counts as wrong.
        right[validation.targets.bags >= 0, validation.classes.index(HEALTHY)] = True
    people = len(np.unique(validation.people))

    def loss(log_temperature: float) -> float:
        found = np.log((softmax(logs / np.exp(log_temperature)) * right).sum(1).clip(1e-12))
        # One person's slices are hardly independent, and few people should change little.
        return float(-people * found.mean() + log_temperature**2 / 2)

    temperature = float(np.exp(minimize_scalar(loss, bounds=(-2, 2)).x))
    with torch.no_grad():
        for parameter in network.classifier.parameters():
            parameter.div_(temperature)
    return temperature
