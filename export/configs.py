"""The Triton configs of one version, made from those in model_repository/."""

from collections.abc import Sequence
from typing import Any

import onnx
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from covidnets.engine_kinds import ENGINES
from covidnets.engines import INPUT
from covidnets.export.tensorrt import plan_config
from covidnets.protocol import CANVAS_MODEL, MAX_MEMBERS, SLICE_MODEL, STUDY_MODEL, ModelInfo
from covidnets.repository import TEMPLATES

Config = Any


def template(name: str) -> Config:
    text = (TEMPLATES / name / "config.pbtxt").read_text()
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def shared_configs(
    model: ModelInfo, graphs: Sequence[onnx.GraphProto], native_plan: bool
) -> list[Config]:
    """Every config but the networks'. `graphs` are the members'."""
    ensemble = _ensemble(model, graphs, native_plan)
    return [
        template("preprocess"),
        _combine(),
        template(STUDY_MODEL),
        ensemble,
        _canvas_ensemble(ensemble, model),
    ]


def network_config(name: str, engine: str, graph: onnx.GraphProto, native_plan: bool) -> Config:
    """`native_plan` serves a TensorRT plan by Triton's own backend instead of the Python one."""
    config = template("network")
    config.name = name
    if ENGINES[engine].gpu:
        config.instance_group[0].kind = model_config_pb2.ModelInstanceGroup.KIND_GPU
        config.dynamic_batching.SetInParent()
    if native_plan:
        del config.input[1:], config.output[len(graph.output) :]
        shapes = {
            value.name: value.type.tensor_type.shape for value in (*graph.input, *graph.output)
        }
        for tensor in (*config.input, *config.output):
            tensor.dims[:] = [size.dim_value for size in shapes[tensor.name].dim[1:]]
        plan_config(config)
    return config


def _combine() -> Config:
    config = template("combine")
    for index in range(MAX_MEMBERS):
        for output in template("network").output:
            name = f"{output.name}_{index}"
            config.input.add(name=name, data_type=output.data_type, dims=output.dims, optional=True)
    return config


def _ensemble(model: ModelInfo, graphs: Sequence[onnx.GraphProto], native_plan: bool) -> Config:
    config = template(SLICE_MODEL)
    config.output[0].dims[0] = len(model.classes)
    config.parameters["classes"].string_value = ",".join(model.classes)
    preprocess, network, combine = template(SLICE_MODEL).ensemble_scheduling.step
    if native_plan:
        del preprocess.output_map["SKIP"], network.input_map["SKIP"]

    steps = config.ensemble_scheduling.step
    del steps[:]
    steps.append(preprocess)
    for index, (member, graph) in enumerate(zip(model.members, graphs, strict=True)):
        steps.append(network)
        steps[-1].model_name = member.name
        steps[-1].output_map.clear()
        for output in (value.name for value in graph.output):
            tensor = f"{member.name}_{network.output_map[output]}"
            steps[-1].output_map[output] = combine.input_map[f"{output}_{index}"] = tensor
    steps.append(combine)
    for step in steps:
        step.model_version = model.version
    return config


def _canvas_ensemble(ensemble: Config, model: ModelInfo) -> Config:
    """The same ensemble, for callers who already hold canvases."""
    config = model_config_pb2.ModelConfig()
    config.CopyFrom(ensemble)
    config.name = CANVAS_MODEL
    del config.input[:]
    config.input.add(name=INPUT, data_type=model_config_pb2.TYPE_UINT8, dims=model.canvas)
    config.ensemble_scheduling.step[0].input_map.clear()
    config.ensemble_scheduling.step[0].input_map["ENSEMBLE_CANVAS"] = INPUT
    return config
