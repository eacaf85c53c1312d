"""What only torch can tell about a network: its layers, and the answers that engines must match."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx
import torch
from torch import nn
from torchvision.models.densenet import _DenseBlock
from torchvision.models.resnet import Bottleneck

from covidnets.engines import Outputs
from covidnets.errors import ExportError
from covidnets.export import outline
from covidnets.export.gate import Reference, gate_canvases
from covidnets.export.rewrites import write_graph
from covidnets.imaging.canvas import CanvasSize, Grey
from covidnets.networks.architectures import IMAGENET_MEAN, IMAGENET_STD, Network, normalise


def to_onnx(network: Network, canvas: CanvasSize) -> onnx.ModelProto:
    """The rewritten graph, carrying the reference values that its engines must match."""
    model = rewritten(network, canvas)
    reference_for(network, canvas).attach(model)
    return model


def rewritten(network: Network, canvas: CanvasSize) -> onnx.ModelProto:
    tensors = {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}
    return write_graph(outline_of(network), tensors, canvas)


def reference_for(network: Network, canvas: CanvasSize) -> Reference:
    canvases = gate_canvases(canvas)
    return Reference(canvases, reference_outputs(network, canvases))


@torch.inference_mode()
def reference_outputs(network: Network, canvases: Grey) -> Outputs:
    """What the network, as it was trained and in FP32, makes of the canvases."""
    trunk = network.eval().trunk(normalise(torch.from_numpy(canvases)))
    features = trunk.mean((2, 3))
    linears = filter(None, [network.classifier, network.opacity])
    maps = (linear(trunk.movedim(1, -1)).movedim(-1, 1).numpy() for linear in linears)
    return Outputs(network.classifier(features).numpy(), features.numpy(), *maps)


def outline_of(network: Network) -> outline.Outline:
    names = {module: name for name, module in network.named_modules()}
    trunk = list(_layers(network.trunk, names))
    return outline.Outline(network.architecture, IMAGENET_MEAN, IMAGENET_STD, trunk)


def _layers(modules: Iterable[nn.Module], names: dict[nn.Module, str]) -> Iterator[outline.Layer]:
    for module in modules:
        match module:
            case nn.Sequential():
                yield from _layers(module, names)
            case nn.Conv2d():
                yield outline.Conv(names[module], _window(module))
            case nn.BatchNorm2d():
                yield outline.BatchNorm(names[module], module.eps)
            case nn.ReLU():
                yield outline.Relu()
            case nn.MaxPool2d():
                yield outline.MaxPool(_window(module))
            case nn.AvgPool2d():
                yield outline.AveragePool(_window(module))
            case Bottleneck():
                path = "conv1 bn1 relu conv2 bn2 relu conv3 bn3".split()  # noqa: SIM905
                branch = _layers([getattr(module, name) for name in path], names)
                yield outline.Residual(list(branch), list(_layers(module.downsample or [], names)))
                yield outline.Relu()
            case _DenseBlock():
                for layer in module.values():
                    yield outline.Dense(list(_layers(layer.children(), names)))
            case _:
                raise ExportError(f"cannot export a {type(module).__name__} layer")


def _window(layer: nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) -> outline.Window:
    kernel, stride, padding = (
        np.broadcast_to(value, 2).tolist()
        for value in (layer.kernel_size, layer.stride, layer.padding)
    )
    return {"kernel_shape": kernel, "strides": stride, "pads": padding * 2}
