"""The FP16 graph. A strongly typed TensorRT network computes in the types that its graph names."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from covidnets.engines import OUTPUTS
from covidnets.errors import ExportError

_STEM = ["Cast", "Unsqueeze", "Sub", "Mul", "Conv", "Conv", "Add"]


def _narrowed(values: NDArray[Any]) -> NDArray[np.float16]:
    if not np.abs(values).max() <= np.finfo(np.float16).max:
        raise ExportError("the network has a weight that FP16 cannot hold")
    return values.astype(np.float16)


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """A graph from `export.rewrites` with its trunk in FP16. The head and the outputs stay FP32."""
    graph = onnx.GraphProto()
    graph.CopyFrom(model.graph)
    constants = {value.name: numpy_helper.to_array(value) for value in graph.initializer}
    nodes = list(graph.node)
    if [node.op_type for node in nodes[: len(_STEM)]] != _STEM:
        raise ExportError("the graph was not written by covidnets export")
    start = next(index for index, node in enumerate(nodes) if node.output[0] in OUTPUTS)
    trunk = _two_channel_stem(nodes[: len(_STEM)], constants) + nodes[len(_STEM) : start]
    for name in _read_by(trunk) & constants.keys():
        if constants[name].dtype == np.float32:
            constants[name] = _narrowed(constants[name])

    # The head reads the trunk under its old name, which now belongs to the FP32 copy.
    last = trunk[-1].output[0]
    trunk[-1].output[0] = f"{last}_half"
    widen = helper.make_node("Cast", trunk[-1].output, [last], "widen", to=TensorProto.FLOAT)
    nodes = [*trunk, widen, *nodes[start:]]
    used = sorted(_read_by(nodes) & constants.keys())
    initializers = [numpy_helper.from_array(constants[name], name) for name in used]
    half = helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers)
    return helper.make_model(half, opset_imports=model.opset_import, ir_version=model.ir_version)


def _two_channel_stem(
    stem: list[onnx.NodeProto], constants: dict[str, NDArray[Any]]
) -> list[onnx.NodeProto]:
    """Make the ones of the constant convolution a second input channel, by broadcasting.

    Tensor cores pad the channels anyway, and no addition is left between convolution and ReLU.
    """
    cast, unsqueeze, centre, scale, varying, constant, add = stem
    cast.attribute[0].i = TensorProto.FLOAT16
    # (grey - centre) * scale in the first channel, and grey * 0 + 1 in the second.
    slope = constants[scale.input[1]]
    factors = {"slopes": [slope, 0], "offsets": [-constants[centre.input[1]] * slope, 1]}
    for name, pair in factors.items():
        constants[name] = np.array(pair, np.float32).reshape(1, 2, 1, 1)
    weight = np.concatenate([constants[node.input[1]] for node in (varying, constant)], axis=1)
    # Rounding the bias would shift a whole channel, and a DenseNet's batch norms magnify that.
    # The middle tap over the ones is always on the canvas, so it can carry what rounding drops.
    bias, middle = constants[constant.input[2]], weight.shape[2] // 2
    weight[:, 1, middle, middle] += bias - _narrowed(bias)
    constants[constant.input[1]] = weight
    constant.input[0], constant.output[0] = "channels", add.output[0]
    return [
        cast,
        unsqueeze,
        helper.make_node("Mul", [unsqueeze.output[0], "slopes"], ["scaled"], "scaled"),
        helper.make_node("Add", ["scaled", "offsets"], ["channels"], "channels"),
        constant,
    ]


def _read_by(nodes: list[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.input}
