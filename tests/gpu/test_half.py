"""The FP16 graph's numbers. ONNX Runtime's CPU would keep activations in FP32, and hide errors."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

from covidnets.engines import INPUT, OUTPUTS, Outputs
from covidnets.errors import ExportError
from covidnets.export import gate
from covidnets.export.half import to_half
from tests.gpu.rehearsal import tiny_model

OPERATORS = {
    "Cast": lambda x, to: x,
    "Unsqueeze": lambda x, axes: x.unsqueeze(int(axes)),
    "Add": torch.add,
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ReduceMean": lambda x, axes, keepdims: x.mean(axes),
    "Conv": lambda x, weight, bias=None, strides=1, pads=(0, 0), **_: functional.conv2d(
        x, weight, bias, strides, pads[:2]
    ),
    "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(
        x, kernel_shape, strides, pads[:2]
    ),
    "AveragePool": lambda x, kernel_shape, strides, pads: functional.avg_pool2d(x, kernel_shape),
}


def types_of(model):
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: value.type.tensor_type.elem_type for value in values}


def engine_of(model):
    """Sums in FP32, and rounds after every node whose type is FP16, as if nothing were fused."""
    types = types_of(model)
    constants = {value.name: numpy_helper.to_array(value) for value in model.graph.initializer}

    def run(canvases):
        values = {k: torch.tensor(v).float() for k, v in (constants | {INPUT: canvases}).items()}
        for node in model.graph.node:
            options = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
            result = OPERATORS[node.op_type](*(values[name] for name in node.input), **options)
            (name,) = node.output
            values[name] = result.half().float() if types[name] == TensorProto.FLOAT16 else result
        return Outputs(*(values[name].numpy() for name in OUTPUTS if name in values))

    return SimpleNamespace(run=run)


def test_the_trunk_is_fp16_between_uint8_and_fp32(small_model):
    before = small_model.SerializeToString()
    half = to_half(small_model)
    onnx.checker.check_model(half, full_check=True)
    others = {name: kind for name, kind in types_of(half).items() if kind != TensorProto.FLOAT16}
    head_input = half.graph.node[-1].input[0]
    wide = dict.fromkeys(
        [*(value.name for value in half.graph.output), head_input], TensorProto.FLOAT
    )
    assert others == {INPUT: TensorProto.UINT8} | wide
    assert small_model.SerializeToString() == before


def test_it_passes_the_gate(full_model):
    gate.check(engine_of(to_half(full_model)), gate.Reference.attached_to(full_model))


def test_the_stems_bias_survives_rounding(small_model):
    def constant_part(model, index):
        """The bias plus the middle tap over the ones, which every pixel gets."""
        constants = {value.name: numpy_helper.to_array(value) for value in model.graph.initializer}
        convolution = [node for node in model.graph.node if node.op_type == "Conv"][index]
        weight, bias = (constants[name].astype(float) for name in convolution.input[1:])
        return bias + weight[:, -1, 3, 3]

    found, wanted = constant_part(to_half(small_model), 0), constant_part(small_model, 1)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-5)


def with_stem_scaled(factor):
    model = tiny_model()
    name = next(node for node in model.graph.node if node.op_type == "Conv").input[1]
    weight = next(value for value in model.graph.initializer if value.name == name)
    values = numpy_helper.to_array(weight)
    weight.CopyFrom(numpy_helper.from_array(values * np.float32(factor / values.max()), name))
    return model


def test_an_overflow_inside_the_graph_shows():
    model = with_stem_scaled(5e4)
    outputs = engine_of(to_half(model)).run(gate.Reference.attached_to(model).canvases)
    assert not np.isfinite(outputs.logits).all()


def test_a_weight_past_fp16_is_refused():
    with pytest.raises(ExportError, match="FP16 cannot hold"):
        to_half(with_stem_scaled(1e5))
