"""Small ensembles with random weights, whose answers still differ from slice to slice."""

from functools import cache

import numpy as np

from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.phantom import draw_phantom
from covidnets.imaging.prepare import prepare
from covidnets.probability import softmax
from covidnets.repository import Repository
from covidnets.scans.reading import read_slice
from tests.samples import picture_bytes

CANVAS = CanvasSize(64, 96)
CLASSES = ("covid", "healthy", "other")
PAIR = ("covid_resnet", "covid_densenet")


@cache
def picture(seed):
    return picture_bytes(draw_phantom(seed), compress_level=1)


def canvases_of(files, size=CANVAS):
    return np.stack([prepare(read_slice(file), size).canvas for file in files])


def random_network(architecture, seed=0, classes=3, size=CANVAS):
    import torch

    from covidnets.networks.architectures import Network

    torch.manual_seed(seed)
    network = Network(architecture, classes)
    canvases = torch.from_numpy(canvases_of(map(picture, range(8)), size))
    with torch.no_grad():
        for norm in network.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1
                norm.weight.uniform_(0.4, 1)
                norm.bias.uniform_(0.1, 0.5)
        network.train()(canvases)
        # Centred and spread, so that a swapped answer shows.
        logits = network.eval()(canvases)
        gain = 0.5 / logits.std(0).mean()
        network.classifier.weight.mul_(gain)
        network.classifier.bias.sub_(logits.mean(0)).mul_(gain)
    return network


def write_checkpoints(folder, architectures=PAIR, seed=0, classes=CLASSES, size=CANVAS):
    from covidnets.networks.checkpoint import Checkpoint

    paths = [folder / f"{name}.safetensors" for name in architectures]
    for path in paths:
        Checkpoint(random_network(path.stem, seed, len(classes), size), classes, size).save(path)
    return paths


def export(root, checkpoints):
    from covidnets.export import publish

    return publish.export(Repository(root), checkpoints, "fused-cpu")


def pytorch_probabilities(checkpoints, files):
    from covidnets.export.to_onnx import reference_outputs
    from covidnets.networks.checkpoint import load_ensemble

    members = load_ensemble(checkpoints)
    canvases = canvases_of(files, members[0].canvas)
    chunks = np.array_split(canvases, -(-len(canvases) // 4))
    logits = [
        np.concatenate([reference_outputs(member.network, chunk).logits for chunk in chunks])
        for member in members
    ]
    return softmax(logits).mean(0)
