"""Making a trained network as confident as it is right."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from covidnets.networks.architectures import Network
from covidnets.probability import softmax
from covidnets.training.data.examples import Examples, score
from covidnets.verdict.rule import log_of


def fit_temperature(network: Network, validation: Examples) -> float:
    """Divide the logits, inside the classifier, by the temperature that suits `validation`.

    No label changes, and every engine then gives the same calibrated probabilities.
    """
    logs, labels = log_of(score(network, validation.canvases)[0]), validation.labels.numpy()
    people = len(np.unique(validation.people))

    def loss(log_temperature: float) -> float:
        found = log_of(softmax(logs / np.exp(log_temperature)))[np.arange(len(labels)), labels]
        # One person's slices are hardly independent, and few people should change little.
        return float(-people * found.mean() + log_temperature**2 / 2)

    temperature = float(np.exp(minimize_scalar(loss, bounds=(-2, 2)).x))
    with torch.no_grad():
        for parameter in network.classifier.parameters():
            parameter.div_(temperature)
    return temperature
