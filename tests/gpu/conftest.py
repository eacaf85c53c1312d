from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from covidnets.engines import fused_gpu, nvidia, tensorrt
from covidnets.export.to_onnx import to_onnx
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.checkpoint import Checkpoint
from covidnets.weights import SHIPPED
from tests.gpu import rehearsal, running


@pytest.fixture(scope="session", params=SHIPPED, ids=lambda path: path.stem)
def checkpoint(request):
    return Checkpoint.load(request.param)


@pytest.fixture(scope="session")
def full_model(checkpoint):
    return to_onnx(checkpoint.network, checkpoint.canvas)


@pytest.fixture(scope="session")
def small_model(checkpoint):
    return to_onnx(checkpoint.network, CanvasSize(61, 77))


@pytest.fixture(scope="session")
def interpreter():
    """Calls a function in the process that interprets kernels."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, get_context("spawn"), running.start_interpreting) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def trace(request):
    """`running.trace`, on each device. A GPU runs its own architecture's tiles."""
    if request.param == "interpreter":
        call = request.getfixturevalue("interpreter")
        return lambda plan, canvases, setting: call(running.trace, plan, canvases, "cpu", setting)
    if reason := fused_gpu.unavailable():
        pytest.skip(f"fused-gpu: {reason}")

    def on_gpu(plan, canvases, setting):
        batch = setting[1] if setting else len(canvases)
        return running.trace(plan, canvases, "cuda", (nvidia.architecture(), batch))

    return on_gpu


@pytest.fixture
def pretend_gpu():
    with rehearsal.pretend_gpu():
        yield


@pytest.fixture
def rtx(monkeypatch, tmp_path):
    """TensorRT-RTX in TensorRT's place, with a cache of its own. It builds plans without a GPU."""
    module = pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX, which is x86-64 only")
    monkeypatch.setenv(tensorrt.PACKAGE_VARIABLE, "tensorrt_rtx")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return module
