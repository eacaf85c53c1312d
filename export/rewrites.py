"""A network as an ONNX graph, with the exact rewrites that every engine starts from.

The graph is written node by node: tracing takes seconds and would only have to be undone.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torchvision.models.densenet import _DenseBlock
from torchvision.models.resnet import Bottleneck

from covidnets.engines import INPUT, OUTPUTS
from covidnets.errors import ExportError
from covidnets.imaging.canvas import PADDING, CanvasSize
from covidnets.networks.architectures import IMAGENET_MEAN, IMAGENET_STD, Network

Array = NDArray[np.float64]

_OPSET = 17
_IR_VERSION = 8
# Grey levels are centred and divided by a power of two, which is exact in FP16 too.
_GREY_STEP = 64


def rewritten(network: Network, canvas: CanvasSize) -> onnx.ModelProto:
    graph = _Graph()
    stem, stem_norm, *layers = network.trunk
    assert isinstance(stem, nn.Conv2d)
    assert isinstance(stem_norm, nn.BatchNorm2d)
    trunk = graph.chain(graph.stem(stem, stem_norm, canvas), layers)

    # The classifier commutes with average pooling, so applied first it gives the activation maps.
    logits, features, maps, opacity = OUTPUTS
    outputs = [logits, features, graph.pixelwise(trunk, network.classifier, maps)]
    graph.node("ReduceMean", maps, axes=[2, 3], keepdims=0, output=logits)
    graph.node("ReduceMean", trunk, axes=[2, 3], keepdims=0, output=features)
    if network.opacity:
        outputs.append(graph.pixelwise(trunk, network.opacity, opacity))

    shape: list[str | int] = ["batch", canvas.height, canvas.width]
    body = helper.make_graph(
        graph.nodes,
        network.architecture,
        [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        graph.constants,
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def node(
        self, op: str, *inputs: str | NDArray[Any], output: str = "", **attributes: Any
    ) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = output or f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output], output, **attributes))
        return output

    def constant(self, value: NDArray[Any]) -> str:
        stored = value.astype(np.float32) if value.dtype.kind == "f" else value
        self.constants.append(numpy_helper.from_array(stored, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def pixelwise(self, x: str, linear: nn.Linear, output: str) -> str:
        weight = _array(linear.weight)[:, :, None, None]
        return self.node("Conv", x, weight, _array(linear.bias), output=output)

    def stem(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, canvas: CanvasSize) -> str:
        """One grey channel in place of three normalised ones.

        Normalising is `slope * grey + offset`, but the zero padding comes after it and has no
        offset. So the offsets are a convolution over ones, which is constant and folds away.
        """
        weight, bias = _folded(conv, norm)
        mean, std = (np.reshape(values, (3, 1, 1)) for values in (IMAGENET_MEAN, IMAGENET_STD))
        slopes = (weight * _GREY_STEP / (255 * std)).sum(1, keepdims=True)
        offsets = (weight * (PADDING / 255 - mean) / std).sum(1, keepdims=True)
        ones = np.ones((1, 1, canvas.height, canvas.width))
        grey = self.node("Unsqueeze", self.node("Cast", INPUT, to=TensorProto.FLOAT), np.array([1]))
        grey = self.node("Sub", grey, np.array(float(PADDING)))
        grey = self.node("Mul", grey, np.array(1 / _GREY_STEP))
        varying = self.node("Conv", grey, slopes, **_window(conv))
        return self.node("Add", varying, self.node("Conv", ones, offsets, bias, **_window(conv)))

    def chain(self, x: str, modules: Iterable[nn.Module]) -> str:
        layers = _flattened(modules)
        while layers:
            match layers:
                case [nn.Conv2d() as conv, nn.BatchNorm2d() as norm, *layers]:
                    x = self.node("Conv", x, *_folded(conv, norm), **_window(conv))
                case [nn.Conv2d(kernel_size=(1, 1)) as conv, nn.AvgPool2d() as pool, *layers]:
                    # Both are linear, and pooling first leaves a quarter of the pixels.
                    x = self.chain(x, [pool])
                    layers = [conv, *layers]
                case [layer, *layers]:
                    x = self.layer(x, layer)
        return x

    def layer(self, x: str, layer: nn.Module) -> str:
        match layer:
            case nn.Conv2d():
                return self.node("Conv", x, _array(layer.weight), **_window(layer))
            case nn.BatchNorm2d():
                scale, shift = (values[:, None, None] for values in _affine(layer))
                return self.node("Add", self.node("Mul", x, scale), shift)
            case nn.ReLU():
                return self.node("Relu", x)
            case nn.MaxPool2d():
                return self.node("MaxPool", x, **_window(layer))
            case nn.AvgPool2d():
                return self.node("AveragePool", x, **_window(layer))
            case Bottleneck():
                path = "conv1 bn1 relu conv2 bn2 relu conv3 bn3".split()  # noqa: SIM905
                branch = self.chain(x, [getattr(layer, name) for name in path])
                shortcut = self.chain(x, layer.downsample or [])
                return self.node("Relu", self.node("Add", branch, shortcut))
            case _DenseBlock():
                for dense_layer in layer.values():
                    x = self.node("Concat", x, self.chain(x, dense_layer.children()), axis=1)
                return x
        raise ExportError(f"cannot export a {type(layer).__name__} layer")


def _flattened(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [
        layer
        for module in modules
        for layer in (_flattened(module) if isinstance(module, nn.Sequential) else [module])
    ]


def _array(tensor: Tensor | None) -> Array:
    assert tensor is not None
    return tensor.detach().cpu().double().numpy()


def _affine(norm: nn.BatchNorm2d) -> tuple[Array, Array]:
    scale = _array(norm.weight) / np.sqrt(_array(norm.running_var) + norm.eps)
    return scale, _array(norm.bias) - scale * _array(norm.running_mean)


def _folded(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Array, Array]:
    scale, shift = _affine(norm)
    return _array(conv.weight) * scale[:, None, None, None], shift


def _window(layer: nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) -> dict[str, Any]:
    kernel, stride, padding = (
        np.broadcast_to(value, 2).tolist()
        for value in (layer.kernel_size, layer.stride, layer.padding)
    )
    return {"kernel_shape": kernel, "strides": stride, "pads": padding * 2}
