"""Checkpoint to ONNX: the only step of an export that needs torch."""

import onnx
import torch

from covidnets.engines import Outputs
from covidnets.export.gate import Reference, gate_canvases
from covidnets.export.rewrites import rewritten
from covidnets.imaging.canvas import CanvasSize, Grey
from covidnets.networks.architectures import Network, normalise


def to_onnx(network: Network, canvas: CanvasSize) -> onnx.ModelProto:
    """The rewritten graph, carrying the reference values that its engines must match."""
    model = rewritten(network, canvas)
    canvases = gate_canvases(canvas)
    Reference(canvases, reference_outputs(network, canvases)).attach(model)
    return model


@torch.inference_mode()
def reference_outputs(network: Network, canvases: Grey) -> Outputs:
    """What the network, as it was trained and in FP32, makes of the canvases."""
    trunk = network.eval().trunk(normalise(torch.from_numpy(canvases)))
    features = trunk.mean((2, 3))
    linears = filter(None, [network.classifier, network.opacity])
    maps = (linear(trunk.movedim(1, -1)).movedim(-1, 1).numpy() for linear in linears)
    return Outputs(network.classifier(features).numpy(), features.numpy(), *maps)
