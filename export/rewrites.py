"""A network as an ONNX graph, with the exact rewrites that every engine starts from.

The graph is written node by node: tracing takes seconds and would only have to be undone.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from covidnets.engines import INPUT, OUTPUTS
from covidnets.export.outline import (
    AveragePool,
    BatchNorm,
    Conv,
    Dense,
    Layer,
    MaxPool,
    Outline,
    Relu,
    Residual,
)
from covidnets.imaging.canvas import PADDING, CanvasSize

Array = NDArray[np.float64]
Tensors = Mapping[str, NDArray[Any]]

_OPSET = 17
_IR_VERSION = 8
# Grey levels are centred and divided by a power of two, which is exact in FP16 too.
_GREY_STEP = 64


def write_graph(outline: Outline, tensors: Tensors, canvas: CanvasSize) -> onnx.ModelProto:
    """`tensors` are the checkpoint's, by name."""
    graph = _Graph(tensors)
    trunk = graph.chain(graph.stem(outline, canvas), outline.trunk[2:])

    # The classifier commutes with average pooling, so applied first it gives the activation maps.
    logits, features, maps, opacity = OUTPUTS
    outputs = [logits, features, graph.pixelwise(trunk, "classifier", maps)]
    graph.node("ReduceMean", maps, axes=[2, 3], keepdims=0, output=logits)
    graph.node("ReduceMean", trunk, axes=[2, 3], keepdims=0, output=features)
    if "opacity.weight" in tensors:
        outputs.append(graph.pixelwise(trunk, "opacity", opacity))

    shape: list[str | int] = ["batch", canvas.height, canvas.width]
    body = helper.make_graph(
        graph.nodes,
        outline.architecture,
        [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        graph.constants,
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


class _Graph:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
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

    def pixelwise(self, x: str, linear: str, output: str) -> str:
        weight, bias = self.arrays(linear, "weight", "bias")
        return self.node("Conv", x, weight[:, :, None, None], bias, output=output)

    def stem(self, outline: Outline, canvas: CanvasSize) -> str:
        """One grey channel in place of three normalised ones.

        Normalising is `slope * grey + offset`, but the zero padding comes after it and has no
        offset. So the offsets are a convolution over ones, which is constant and folds away.
        """
        conv, norm = outline.trunk[:2]
        assert isinstance(conv, Conv)
        assert isinstance(norm, BatchNorm)
        weight, bias = self.folded(conv, norm)
        mean, std = (np.reshape(values, (3, 1, 1)) for values in (outline.mean, outline.std))
        slopes = (weight * _GREY_STEP / (255 * std)).sum(1, keepdims=True)
        offsets = (weight * (PADDING / 255 - mean) / std).sum(1, keepdims=True)
        ones = np.ones((1, 1, canvas.height, canvas.width))
        grey = self.node("Unsqueeze", self.node("Cast", INPUT, to=TensorProto.FLOAT), np.array([1]))
        grey = self.node("Sub", grey, np.array(float(PADDING)))
        grey = self.node("Mul", grey, np.array(1 / _GREY_STEP))
        varying = self.node("Conv", grey, slopes, **conv.window)
        return self.node("Add", varying, self.node("Conv", ones, offsets, bias, **conv.window))

    def chain(self, x: str, layers: Sequence[Layer]) -> str:
        while layers:
            match layers:
                case [Conv() as conv, BatchNorm() as norm, *layers]:
                    x = self.node("Conv", x, *self.folded(conv, norm), **conv.window)
                case [Conv(window={"kernel_shape": [1, 1]}) as conv, AveragePool() as pool, *rest]:
                    # Both are linear, and pooling first leaves a quarter of the pixels.
                    layers = [pool, conv, *rest]
                case [layer, *layers]:
                    x = self.layer(x, layer)
        return x

    def layer(self, x: str, layer: Layer) -> str:
        match layer:
            case Conv(name, window):
                return self.node("Conv", x, *self.arrays(name, "weight"), **window)
            case BatchNorm():
                scale, shift = (values[:, None, None] for values in self.affine(layer))
                return self.node("Add", self.node("Mul", x, scale), shift)
            case Relu():
                return self.node("Relu", x)
            case MaxPool(window) | AveragePool(window):
                return self.node(type(layer).__name__, x, **window)
            case Residual(branch, shortcut):
                return self.node("Add", self.chain(x, branch), self.chain(x, shortcut))
            case Dense(branch):
                return self.node("Concat", x, self.chain(x, branch), axis=1)

    def arrays(self, layer: str, *parts: str) -> list[Array]:
        return [self.tensors[f"{layer}.{part}"].astype(np.float64) for part in parts]

    def affine(self, norm: BatchNorm) -> tuple[Array, Array]:
        parts = "weight", "bias", "running_mean", "running_var"
        weight, bias, mean, variance = self.arrays(norm.name, *parts)
        scale = weight / np.sqrt(variance + norm.epsilon)
        return scale, bias - scale * mean

    def folded(self, conv: Conv, norm: BatchNorm) -> tuple[Array, Array]:
        (weight,), (scale, shift) = self.arrays(conv.name, "weight"), self.affine(norm)
        return weight * scale[:, None, None, None], shift
