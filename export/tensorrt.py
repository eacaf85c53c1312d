"""Builds the tensorrt engine, and configures Triton's own backend for it. TensorRT 10 and 11."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from platformdirs import user_cache_path

from covidnets.engines.tensorrt import Library, library
from covidnets.errors import ExportError
from covidnets.export.half import to_half
from covidnets.files import write_atomically
from covidnets.protocol import MAX_BATCH

# The batch that kernels are chosen for: what the batcher gathers under load.
_USUAL_BATCH = MAX_BATCH // 2


def build(model: onnx.ModelProto, path: Path) -> None:
    """Write a bare plan for the current GPU."""
    write_atomically(path, build_plan(to_half(model)))


def build_plan(model: onnx.ModelProto, usual: int = _USUAL_BATCH, most: int = MAX_BATCH) -> bytes:
    """Compile a graph in the types that it names, for batches of 1 to `most`."""
    tensorrt = library()
    trt = tensorrt.trt
    try:
        builder = trt.Builder(tensorrt.logger)
    except TypeError as error:
        # How the bindings report a constructor that failed.
        raise ExportError(tensorrt.failure("start")) from error
    # TensorRT 10 needs the flag. TensorRT 11 is always strongly typed, and ignores it.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    # The parser owns the weights, so it must live until the build ends.
    parser = trt.OnnxParser(network, tensorrt.logger)
    if not parser.parse(model.SerializeToString()):
        tensorrt.errors[:] = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        raise ExportError(tensorrt.failure("read the graph"))

    canvases = network.get_input(0)
    profile = builder.create_optimization_profile()
    size = tuple(canvases.shape)[1:]
    profile.set_shape(canvases.name, (1, *size), (usual, *size), (most, *size))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    cache_path = user_cache_path("covidnets") / f"{trt.__name__}-{trt.__version__}.timings"
    timings = _attach_timing_cache(tensorrt, config, cache_path)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ExportError(tensorrt.failure("build the plan"))
    # A home that cannot be written to costs only the next build's time.
    with suppress(OSError):
        write_atomically(cache_path, bytes(timings.serialize()))
    return bytes(plan)


def _attach_timing_cache(tensorrt: Library, config: Any, path: Path) -> Any:
    """The timings of earlier builds, or none if they are damaged or from another GPU."""
    try:
        saved = path.read_bytes()
    except OSError:
        saved = b""
    for content in (saved, b""):
        timings = config.create_timing_cache(content)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            tensorrt.errors.clear()
            return timings
    raise ExportError(tensorrt.failure("make a timing cache"))


def plan_config(config: Any) -> None:
    """Turn a network's ModelConfig for the Python backend into one for `tensorrt_plan`."""
    config.platform, config.backend = "tensorrt_plan", "tensorrt"
    config.default_model_filename = "model.plan"
    # TensorRT loads kernels on first use. Warming up does that before the model reports ready.
    warmup = config.model_warmup.add(name="load kernels", batch_size=1)
    for tensor in config.input:
        sample = warmup.inputs[tensor.name]
        sample.data_type, sample.zero_data = tensor.data_type, True
        sample.dims.extend(tensor.dims)
