"""Whole networks, from ONNX through the plan to the running engine."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from covidnets.engine_kinds import EIGHT_BIT, PARITY
from covidnets.engines import Outputs, load
from covidnets.engines.cpu_memory import place
from covidnets.engines.cpu_network import PackedNetwork
from covidnets.engines.fused_cpu import FusedCpu, variants
from covidnets.engines.plan import compile_plan
from covidnets.errors import EngineError, ExportError
from covidnets.export.fused_cpu import build, lower
from covidnets.export.gate import differences, gate_canvases
from covidnets.export.to_onnx import reference_outputs, rewritten
from covidnets.imaging.canvas import CanvasSize, fit
from covidnets.networks.architectures import ARCHITECTURES, Network
from covidnets.networks.checkpoint import Checkpoint
from covidnets.weights import SHIPPED
from tests.plan_reference import run_in_pytorch

SMALL = CanvasSize(67, 101)


def assert_within(share_of_limits, found, expected, limits=PARITY):
    for name, difference in differences(found, expected).items():
        assert difference <= share_of_limits * getattr(limits, name), name


def assert_identical(found, expected):
    np.testing.assert_equal(found.tensors, expected.tensors)


@pytest.fixture(scope="module", params=SHIPPED, ids=lambda path: path.stem)
def shipped(request):
    return Checkpoint.load(request.param)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "engine"
    build(rewritten(Checkpoint.load(SHIPPED[1]).network, SMALL), path)
    return path


@pytest.mark.parametrize("canvas", [SMALL, CanvasSize(32, 158)], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture(architecture, canvas):
    torch.manual_seed(0)
    network = Network(architecture, 2, opacity=canvas == SMALL).requires_grad_(False)
    for norm in (layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        # Fresh batch norms do nothing, and would hide one that was dropped.
        norm.weight.uniform_(0.4, 1)
        norm.bias.normal_(std=0.2)
    canvases = gate_canvases(canvas)[-2:]
    plan, expected = compile_plan(rewritten(network, canvas)), reference_outputs(network, canvases)
    assert_within(0.01, run_in_pytorch(plan, canvases)[0], expected)
    network = lower(plan)
    for variant in variants():
        assert_within(0.5, FusedCpu(network, 2, variant).run(canvases), expected)


def test_shipped_weights_on_the_harshest_canvases(shipped):
    rows, columns = np.indices((shipped.canvas.height, shipped.canvas.width))
    noise = np.random.default_rng(0).integers(0, 2, rows.shape)
    patterns = [rows < 0, rows >= 0, (rows + columns) % 2, columns // 4 % 2, noise]
    canvases = np.uint8(patterns) * np.uint8(255)
    network = lower(compile_plan(rewritten(shipped.network, shipped.canvas)))
    assert_within(
        1, FusedCpu(network, 2).run(canvases), reference_outputs(shipped.network, canvases)
    )
    assert place(network).arena_floats * 4 < 11e6


@pytest.fixture(scope="module")
def real_slices(shipped, real_data):
    """Canvases, and PyTorch's outputs for them."""
    paths = sorted((real_data / "as-published").rglob("*.png"))
    slices = [np.asarray(Image.open(path).convert("L")) for path in paths]
    canvases = np.stack([fit(grey, shipped.canvas)[0] for grey in slices])
    return canvases, reference_outputs(shipped.network, canvases)


@pytest.mark.parametrize(("int8", "limits"), [(False, PARITY), (True, EIGHT_BIT)], ids=["16", "8"])
def test_shipped_weights_on_real_slices(shipped, real_slices, int8, limits):
    canvases, expected = real_slices
    engine = FusedCpu(lower(compile_plan(rewritten(shipped.network, shipped.canvas)), int8), 2)
    assert_within(1 if int8 else 0.5, engine.run(canvases), expected, limits)


@pytest.mark.parametrize("threads", [1, 2, 3, 64])
def test_neither_batch_nor_threads_change_a_result(shipped, threads):
    network, canvases = lower(compile_plan(rewritten(shipped.network, SMALL))), gate_canvases(SMALL)
    alone = [FusedCpu(network, 1).run(canvas[None]) for canvas in canvases]
    expected = Outputs.joined(alone)
    engine = FusedCpu(network, threads)
    assert_identical(engine.run(canvases), expected)
    assert_identical(engine.run(canvases[::-1]), expected.rows(slice(None, None, -1)))


def test_calls_from_several_threads(path):
    engine, batches = load("fused-cpu", path, 2), list(gate_canvases(SMALL)[:, None]) * 4
    with ThreadPoolExecutor(4) as pool:
        for batch, found in zip(batches, pool.map(engine.run, batches), strict=True):
            assert_identical(found, engine.run(batch))


def test_empty_batch(path):
    outputs = load("fused-cpu", path, 2).run(np.zeros((0, 67, 101), np.uint8))
    assert [values.shape for values in outputs] == [(0, 3), (0, 1024), (0, 3, 2, 3)]


@pytest.mark.parametrize(
    "canvases",
    [np.zeros((1, 67, 101)), np.zeros((67, 101), np.uint8), np.zeros((1, 101, 67), np.uint8)],
)
def test_wrong_input(path, canvases):
    with pytest.raises(EngineError, match="takes uint8 canvases"):
        load("fused-cpu", path).run(canvases)


@pytest.mark.parametrize(("threads", "variant"), [(0, None), (1, "mmx")])
def test_wrong_settings(path, threads, variant):
    with pytest.raises(EngineError):
        FusedCpu(PackedNetwork.load(path), threads, variant)


def test_python_runs_while_the_engine_does(path):
    engine, canvases = load("fused-cpu", path), np.zeros((100, 67, 101), np.uint8)
    features, maps = np.full((100, 1024), np.nan, np.float32), np.empty((100, 24), np.float32)
    thread = threading.Thread(target=engine._runner.run, args=(canvases, features, maps))
    thread.start()
    seen_halfway = False
    while thread.is_alive():
        seen_halfway |= not np.isnan(features[0, 0]) and np.isnan(features[-1, 0])
    assert seen_halfway


def test_workers_sleep_when_idle_and_end_with_the_engine(path):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def soon(condition):
        return any(time.sleep(0.02) or condition() for _ in range(250))

    canvases, before = gate_canvases(SMALL), threads()
    engine = load("fused-cpu", path, 4)
    engine.run(canvases)
    workers = threads() - before
    assert len(workers) == 3
    assert soon(lambda: all(psutil.Process(w).status() == psutil.STATUS_SLEEPING for w in workers))
    del engine
    assert soon(lambda: not workers & threads())


def test_serving_imports_neither_torch_nor_onnx(path):
    code = (
        "import sys, covidnets.engines; covidnets.engines.load('fused-cpu', sys.argv[1]);"
        "assert not {'torch', 'onnx'} & set(sys.modules);"
        "import covidnets.export.fused_cpu; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_other_graphs_and_too_small_canvases_are_refused():
    model = rewritten(Checkpoint.load(SHIPPED[1]).network, SMALL)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 9
    with pytest.raises(ExportError, match="too small"):
        compile_plan(model)
    model.graph.node[11].op_type = "Sigmoid"
    with pytest.raises(ExportError, match="cannot fuse"):
        compile_plan(model)
