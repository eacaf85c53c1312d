"""The real build code, through TensorRT-RTX. No plan runs without a GPU, so those are mocks."""

import ctypes
from unittest.mock import create_autospec

import numpy as np
import pytest
from tritonclient.grpc import model_config_pb2

from covidnets import engines
from covidnets.engines import INPUT, OUTPUTS
from covidnets.engines.tensorrt import library
from covidnets.errors import EngineError, ExportError
from covidnets.export import configs, tensorrt
from covidnets.protocol import MAX_BATCH
from tests.gpu.rehearsal import TINY_CANVAS, tiny_model

# TensorRT-RTX accepts a timing cache, and has no use for it.
pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")


@pytest.fixture
def builds(rtx, monkeypatch):
    """Notes what each real build is given."""
    seen, real = [], rtx.Builder.build_serialized_network

    def build(builder, network, config):
        tensors = [network.get_input(0), *map(network.get_output, range(network.num_outputs))]
        layers = map(network.get_layer, range(network.num_layers))
        convolutions = [layer for layer in layers if layer.type == rtx.LayerType.CONVOLUTION]
        seen.append(
            {
                "strong": network.get_flag(rtx.NetworkDefinitionCreationFlag.STRONGLY_TYPED),
                "tensors": {t.name: (t.dtype, tuple(t.shape)) for t in tensors},
                "convolutions": [layer.get_output(0).dtype for layer in convolutions],
                "profiles": config.num_optimization_profiles,
            }
        )
        return real(builder, network, config)

    monkeypatch.setattr(rtx.Builder, "build_serialized_network", build)
    return seen


def test_a_network_builds_strongly_typed_in_fp16(rtx, builds, checkpoint, full_model, tmp_path):
    tensorrt.build(full_model, tmp_path / "model.plan")
    (given,) = builds
    assert given["strong"]
    assert given["profiles"] == 1
    opacity = {"OPACITY": (rtx.float32, (-1, 1, 8, 11))} if checkpoint.network.opacity else {}
    assert given["tensors"] == opacity | {
        INPUT: (rtx.uint8, (-1, 253, 349)),
        "LOGITS": (rtx.float32, (-1, 3)),
        "FEATURES": (rtx.float32, (-1, checkpoint.network.classifier.in_features)),
        "MAPS": (rtx.float32, (-1, 3, 8, 11)),
    }
    types, heads = given["convolutions"], 1 + len(opacity)
    assert (set(types[:-heads]), set(types[-heads:])) == ({rtx.float16}, {rtx.float32})
    parameters = sum(tensor.numel() for tensor in checkpoint.network.parameters())
    assert (tmp_path / "model.plan").stat().st_size > 2 * parameters


def test_the_profile_covers_every_batch_that_the_server_sends(rtx, monkeypatch, tmp_path):
    shapes, real = [], rtx.IBuilderConfig.add_optimization_profile

    def add(config, profile):
        shapes.extend(map(tuple, profile.get_shape(INPUT)))
        return real(config, profile)

    monkeypatch.setattr(rtx.IBuilderConfig, "add_optimization_profile", add)
    tensorrt.build(tiny_model(), tmp_path / "model.plan")
    size = TINY_CANVAS.height, TINY_CANVAS.width
    assert (shapes[0], shapes[2]) == ((1, *size), (MAX_BATCH, *size))


def test_timings_are_kept_and_damaged_ones_replaced(rtx, monkeypatch, tmp_path):
    offered, real = [], rtx.IBuilderConfig.create_timing_cache

    def create(config, content):
        offered.append(content)
        return None if content == b"damaged" else real(config, content)

    monkeypatch.setattr(rtx.IBuilderConfig, "create_timing_cache", create)
    model, path = tiny_model(), tmp_path / "model.plan"
    tensorrt.build(model, path)
    (cache,) = (tmp_path / "cache" / "covidnets").iterdir()
    saved = cache.read_bytes()
    tensorrt.build(model, path)
    cache.write_bytes(b"damaged")
    tensorrt.build(model, path)
    assert offered == [b"", saved, b"damaged", b""]
    assert cache.read_bytes() not in (b"", b"damaged")


def test_a_cache_that_cannot_be_written_does_not_stop_the_build(rtx, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    tensorrt.build(tiny_model(), tmp_path / "model.plan")
    assert (tmp_path / "model.plan").exists()


def test_a_failed_build_gives_tensorrts_reason_and_writes_nothing(rtx, tmp_path):
    model = tiny_model()
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Unheard"
    with pytest.raises(ExportError, match=r"(?s)cannot read the graph: .*Unheard"):
        tensorrt.build(model, tmp_path / "model.plan")
    assert not (tmp_path / "model.plan").exists()


@pytest.mark.parametrize("content", [None, b"", b"not a plan" * 100], ids=["none", "empty", "text"])
def test_a_file_that_is_no_plan_is_an_engine_error(rtx, pretend_gpu, tmp_path, content):
    if content is not None:
        (tmp_path / "model.plan").write_bytes(content)
    with pytest.raises(EngineError, match=r"cannot load .*model\.plan"):
        engines.load("tensorrt", tmp_path / "model.plan")


SHAPES = dict(zip((INPUT, *OUTPUTS), [(2, 3), (3,), (5,), (3, 1, 2), (1, 1, 2)], strict=True))


@pytest.fixture
def mock_plan(rtx, pretend_gpu, monkeypatch, tmp_path):
    """An engine with only the real classes' methods. Its outputs repeat a canvas's first pixel."""

    def new_context():
        context, addresses, batch = create_autospec(rtx.IExecutionContext, instance=True), {}, []

        def at(name, kind):
            return np.ctypeslib.as_array(
                ctypes.cast(addresses[name], ctypes.POINTER(kind)), (batch[-1], *SHAPES[name])
            )

        def execute(stream):
            for index, name in enumerate(OUTPUTS):
                at(name, ctypes.c_float).T[:] = at(INPUT, ctypes.c_uint8)[:, 0, 0] + index
            return stream != 0

        context.set_input_shape = lambda name, shape: not batch.append(shape[0]) and shape[0] <= 8
        context.set_tensor_address = lambda name, address: not addresses.update({name: address})
        context.execute_async_v3.side_effect = execute
        return context

    engine = create_autospec(rtx.ICudaEngine, instance=True)
    engine.num_io_tensors = 5
    engine.get_tensor_name.side_effect = sorted(SHAPES).__getitem__
    engine.get_tensor_dtype.side_effect = lambda name: rtx.uint8 if name == INPUT else rtx.float32
    engine.get_tensor_shape.side_effect = lambda name: rtx.Dims([-1, *SHAPES[name]])
    engine.get_tensor_profile_shape.return_value = [rtx.Dims([n, 2, 3]) for n in (1, 4, 8)]
    engine.create_execution_context.side_effect = new_context
    monkeypatch.setattr(rtx.Runtime, "deserialize_cuda_engine", lambda runtime, content: engine)
    (tmp_path / "model.plan").touch()
    return engine


def test_a_plan_runs_in_chunks_that_its_profile_allows(mock_plan, tmp_path):
    canvases = np.arange(19 * 6, dtype=np.uint8).reshape(19, 2, 3)
    outputs = engines.load("tensorrt", tmp_path / "model.plan").run(canvases)
    for index, (name, found) in enumerate(outputs.tensors.items()):
        assert name == OUTPUTS[index]
        assert found.shape == (19, *SHAPES[name])
        assert (canvases[:, 0, 0] + index == found.T).all()


def test_another_networks_plan_is_refused(mock_plan, tmp_path):
    mock_plan.get_tensor_name.side_effect = ["input", *OUTPUTS].__getitem__
    with pytest.raises(EngineError, match="not a covidnets plan"):
        engines.load("tensorrt", tmp_path / "model.plan")


def test_a_failed_run_gives_tensorrts_reason(rtx, mock_plan, tmp_path):
    context = create_autospec(rtx.IExecutionContext, instance=True)
    context.execute_async_v3.side_effect = lambda stream: library().logger.log(
        rtx.ILogger.Severity.ERROR, "out of memory"
    )
    mock_plan.create_execution_context.side_effect = lambda: context
    engine = engines.load("tensorrt", tmp_path / "model.plan")
    with pytest.raises(EngineError, match="cannot run the plan: out of memory"):
        engine.run(np.zeros((1, 2, 3), np.uint8))


def test_the_config_for_tritons_own_backend():
    config = configs.network_config("tiny", "tensorrt", tiny_model().graph, native_plan=True)
    assert (config.platform, config.backend) == ("tensorrt_plan", "tensorrt")
    assert (config.default_model_filename, config.max_batch_size) == ("model.plan", MAX_BATCH)
    python = configs.network_config("tiny", "tensorrt", tiny_model().graph, native_plan=False)
    assert config.HasField("dynamic_batching")
    assert config.dynamic_batching == python.dynamic_batching
    assert not config.dynamic_batching.preferred_batch_size
    ((name, sample),) = config.model_warmup[0].inputs.items()
    assert (name, sample.data_type, sample.zero_data) == (INPUT, model_config_pb2.TYPE_UINT8, True)
    assert sample.dims == [TINY_CANVAS.height, TINY_CANVAS.width]
