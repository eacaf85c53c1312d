"""Both engines on a real GPU, built and loaded as export does it."""

import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from covidnets import engines
from covidnets.engine_kinds import PARITY
from covidnets.engines import nvidia, tensorrt, unavailable
from covidnets.errors import EngineError
from covidnets.export import gate
from covidnets.export.engines import build_and_gate
from covidnets.export.to_onnx import reference_outputs, to_onnx
from covidnets.imaging.canvas import CanvasSize, fit
from tests.models import random_network

pytestmark = pytest.mark.gpu
DATA_CENTRE = "sm_80", "sm_90", "sm_100", "sm_103"


@pytest.fixture(scope="session", params=["tensorrt", "fused-gpu"])
def name(request):
    if reason := unavailable(request.param):
        pytest.skip(f"{request.param}: {reason}")
    return request.param


@pytest.fixture(scope="session")
def path(name, full_model, tmp_path_factory):
    path = tmp_path_factory.mktemp(name) / "model"
    build_and_gate(name, full_model, path)
    return path


@pytest.fixture(scope="session")
def engine(name, path):
    return engines.load(name, path)


def assert_within_the_gate(found, wanted):
    differences = gate.differences(found, wanted)
    assert all(value <= getattr(PARITY, key) for key, value in differences.items()), differences


def test_every_batch_size_passes_the_gate(engine, full_model):
    reference, rng = gate.Reference.attached_to(full_model), np.random.default_rng(0)
    for batch in rng.permutation([*range(1, 66), 131]):
        rows = rng.integers(len(reference.canvases), size=batch)
        wanted = reference.outputs.rows(rows)
        assert_within_the_gate(engine.run(reference.canvases[rows]), wanted)
    empty = engine.run(reference.canvases[:0])
    assert [values.shape for values in empty] == [values[:0].shape for values in reference.outputs]


def test_results_repeat_exactly_from_any_thread(engine, full_model):
    """A race between programs, lanes or callers shows as a result that moves."""
    canvases = np.tile(gate.Reference.attached_to(full_model).canvases, (14, 1, 1))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(engine.run, [canvases] * 20)
    for other in others:
        np.testing.assert_equal(other.tensors, first.tensors)


def test_real_slices_pass_the_gate(engine, checkpoint, real_data):
    with (real_data / "sars-cov-2-ct-split.csv").open() as file:
        folders = [row["folder"] for row in csv.DictReader(file) if row["split"] == "train"]
    files = [min((real_data / "sars-cov-2-ct" / folder).glob("*.png")) for folder in folders]
    greys = [np.asarray(Image.open(file).convert("L")) for file in files]
    canvases = np.stack([fit(grey, checkpoint.canvas)[0] for grey in greys])
    for part in np.split(canvases, [1, 4, 20, 60]):
        assert_within_the_gate(engine.run(part), reference_outputs(checkpoint.network, part))


def test_a_file_cut_short_is_an_engine_error(name, path, tmp_path):
    (tmp_path / "model").write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(EngineError):
        engines.load(name, tmp_path / "model")


@pytest.mark.parametrize("architecture", ["resnet50", "densenet121"])
def test_the_baselines_pass_the_gate_on_another_canvas(name, architecture, tmp_path):
    canvas = CanvasSize(97, 131)
    network = random_network(architecture, classes=2, size=canvas)
    build_and_gate(name, to_onnx(network, canvas), tmp_path / "model")


def test_tensorrt_rtx_where_tensorrt_is_missing(request, full_model, tmp_path):
    if reason := nvidia.unavailable((7, 5), "tensorrt_rtx"):
        pytest.skip(f"TensorRT-RTX: {reason}")
    if nvidia.architecture() in DATA_CENTRE:
        pytest.skip("TensorRT-RTX: it lists no GPU of this architecture")
    if not tensorrt.unavailable():
        pytest.skip("TensorRT-RTX: not tried, since TensorRT is installed")
    request.getfixturevalue("rtx")
    build_and_gate("tensorrt", full_model, tmp_path / "model")
