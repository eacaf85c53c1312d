"""The rewritten ONNX graph as a list of fused steps, which the fused engines execute.

Activations are channels-last buffers [height, width, channels]. Every channel of a buffer is
written once, before anything reads it, so an engine is free to place and reuse their memory.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from covidnets.engines.interface import INPUT, OUTPUTS
from covidnets.errors import ExportError

Weights = NDArray[np.float32]


@dataclass(frozen=True)
class Buffer:
    height: int
    width: int
    channels: int


@dataclass(frozen=True)
class View:
    """A range of the channels of `Plan.buffers[buffer]`."""

    buffer: int
    offset: int
    channels: int


@dataclass(frozen=True)
class Activation:
    """max(0, scale * x + shift) for each channel: a batch norm and its ReLU."""

    scale: Weights
    shift: Weights


@dataclass(frozen=True)
class Stem:
    """max_pool(relu(conv(canvas - centre, weight) + conv(ones, inside) + bias)).

    Both convolutions pad with zeros, so the second is constant except at the border. The max
    pool is 3x3 with stride 2 and padding 1.
    """

    target: View
    centre: float
    weight: Weights  # [out, size, size]
    inside: Weights  # [out, size, size]
    bias: Weights  # [out]
    stride: int
    padding: int


@dataclass(frozen=True)
class Conv:
    """In this order: activation, pooling, zero padding, convolution, bias, residual, ReLU."""

    source: View
    target: View
    weight: Weights  # [out, size, size, in]
    bias: Weights  # [out]
    stride: int = 1
    padding: int = 0
    activation: Activation | None = None
    pool: bool = False  # 2x2 averages with stride 2; an odd last row or column is dropped
    residual: View | None = None
    relu: bool = False


@dataclass(frozen=True)
class Head:
    """After the activation: features are the means, maps the 1x1 convolution, logits its means."""

    source: View
    weight: Weights  # [classes + opacity, in]
    bias: Weights  # [classes + opacity]
    activation: Activation | None = None
    opacity: bool = False  # whether a last row makes the opacity's map


Step = Stem | Conv | Head


@dataclass(frozen=True)
class Plan:
    """One stem, then convolutions, then one head."""

    height: int
    width: int
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]

    @property
    def head(self) -> Head:
        assert isinstance(self.steps[-1], Head)
        return self.steps[-1]


def compile_plan(model: onnx.ModelProto) -> Plan:
    """Fuse a graph that `export.rewrites` wrote."""
    height, width = (dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:])
    compiler = _Compiler(model.graph)
    compiler.stem(height, width)
    while compiler.nodes:
        compiler.step()
    return Plan(height, width, tuple(compiler.buffers), tuple(compiler.steps))


class _Compiler:
    """Eats the nodes from the front, a step's worth at a time."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = list(graph.node)
        self.constants = {value.name: numpy_helper.to_array(value) for value in graph.initializer}
        self.views: dict[str, View] = {}
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []

    def comes(self, op: str, reading: str | None = None) -> bool:
        if not self.nodes or self.nodes[0].op_type != op:
            return False
        return reading is None or reading in self.nodes[0].input

    def take(self, op: str, reading: str | None = None, **wanted: Any) -> onnx.NodeProto:
        if not self.comes(op, reading) or not wanted.items() <= _attributes(self.nodes[0]).items():
            found = self.nodes[0].name if self.nodes else "the end"
            raise ExportError(f"cannot fuse this graph: expected {op} {wanted or ''} at {found}")
        return self.nodes.pop(0)

    def operand(self, node: onnx.NodeProto, index: int = 1) -> Weights:
        return self.constants[node.input[index]]

    def allocate(self, height: int, width: int, channels: int) -> View:
        if min(height, width) < 1:
            raise ExportError("the canvas is too small for this network")
        self.buffers.append(Buffer(height, width, channels))
        return View(len(self.buffers) - 1, 0, channels)

    def stem(self, height: int, width: int) -> None:
        self.take("Cast", INPUT)
        self.take("Unsqueeze")
        centre, scale = (float(self.operand(self.take(op))) for op in ("Sub", "Mul"))
        varying, constant = self.take("Conv"), self.take("Conv")
        self.take("Add")
        self.take("Relu")
        pool = self.take("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        size, stride, padding = _window(varying)
        sides = (((side + 2 * padding - size) // stride) // 2 + 1 for side in (height, width))
        weight, inside = self.operand(varying)[:, 0] * scale, self.operand(constant)[:, 0]
        target = self.views[pool.output[0]] = self.allocate(next(sides), next(sides), len(weight))
        bias = self.operand(constant, 2)
        self.steps.append(Stem(target, centre, weight, inside, bias, stride, padding))

    def step(self) -> None:
        name = self.nodes[0].input[0]
        if name not in self.views:
            raise ExportError(f"cannot fuse this graph: nothing wrote {name}")
        source, activation = self.views[name], None
        if self.comes("Mul"):
            scale, shift = (self.operand(self.take(op)).ravel() for op in ("Mul", "Add"))
            activation, name = Activation(scale, shift), self.take("Relu").output[0]
        if pool := self.comes("AveragePool"):
            name = self.take("AveragePool", name, kernel_shape=[2, 2], strides=[2, 2]).output[0]
        node = self.take("Conv", name)
        weight = np.ascontiguousarray(self.operand(node).transpose(0, 2, 3, 1))
        bias = self.operand(node, 2) if len(node.input) > 2 else np.zeros(len(weight), np.float32)
        if node.output[0] == OUTPUTS[2]:
            self.take("ReduceMean", node.output[0])
            self.take("ReduceMean", name)
            weight = weight[:, 0, 0]
            if opacity := self.comes("Conv", name):
                node = self.take("Conv")
                weight = np.vstack([weight, self.operand(node)[:, :, 0, 0]])
                bias = np.append(bias, self.operand(node, 2))
            self.steps.append(Head(source, weight, bias, activation, opacity))
            return
        size, stride, padding = _window(node)
        shape = self.buffers[source.buffer]
        rows, columns = (
            (side // (1 + pool) + 2 * padding - size) // stride + 1
            for side in (shape.height, shape.width)
        )
        name = node.output[0]
        if self.comes("Concat", name):
            concat = self.take("Concat", axis=1)
            target = self.append_to(concat, len(weight))
        else:
            target = self.views[name] = self.allocate(rows, columns, len(weight))
        self.steps.append(Conv(source, target, weight, bias, stride, padding, activation, pool))
        if self.comes("Add", name):
            name = self.add_residual(self.take("Add"))
        if self.comes("Relu", name):
            last = self.steps.pop()
            assert isinstance(last, Conv)
            self.steps.append(replace(last, relu=True))
            self.views[self.take("Relu").output[0]] = last.target

    def append_to(self, concat: onnx.NodeProto, channels: int) -> View:
        """Widen a dense block's one buffer, and return the new channels."""
        earlier = self.views[concat.input[0]]
        total = earlier.channels + channels
        self.buffers[earlier.buffer] = replace(self.buffers[earlier.buffer], channels=total)
        self.views[concat.output[0]] = replace(earlier, channels=total)
        return View(earlier.buffer, earlier.channels, channels)

    def add_residual(self, add: onnx.NodeProto) -> str:
        """The branch's last convolution adds the shortcut, so it moves behind the shortcut's."""
        branch, shortcut = (self.views[name] for name in add.input)
        index = next(
            index
            for index, step in enumerate(self.steps)
            if isinstance(step, Conv) and step.target == branch
        )
        last = self.steps.pop(index)
        assert isinstance(last, Conv)
        self.steps.append(replace(last, residual=shortcut))
        self.views[add.output[0]] = branch
        return str(add.output[0])


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def _window(node: onnx.NodeProto) -> tuple[int, int, int]:
    attributes = _attributes(node)
    return attributes["kernel_shape"][0], attributes["strides"][0], attributes["pads"][0]
