import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from torch import nn

from covidnets.engine_kinds import ENGINES
from covidnets.engines import INPUT, Outputs, nvidia
from covidnets.errors import ExportError
from covidnets.export import engines, gate
from covidnets.export.engines import build_and_gate
from covidnets.export.to_onnx import to_onnx
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.architectures import ARCHITECTURES
from covidnets.networks.checkpoint import Checkpoint
from covidnets.weights import SHIPPED
from tests.gpu.rehearsal import tiny_model
from tests.models import CANVAS, random_network


def with_opacity(network):
    network.opacity = nn.Linear(network.classifier.in_features, 1)
    return network


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_rewrites_are_exact_on_an_odd_canvas(architecture):
    size = CanvasSize(67, 93)
    model = to_onnx(with_opacity(random_network(architecture, size=size)), size)
    reference = gate.Reference.attached_to(model)
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, {INPUT: reference.canvases}
    )
    assert max(gate.differences(Outputs(*found), reference.outputs).values()) < 2e-4
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("layer", [0, 20, -2])
def test_one_corrupted_layer_is_rejected_even_behind_saturated_probabilities(layer, tmp_path):
    network = random_network("covid_densenet")
    network.classifier.bias.data[0] += 30
    model = to_onnx(network, CANVAS)
    build_and_gate("fused-cpu", model, tmp_path / "sound")

    name = [node for node in model.graph.node if node.op_type == "Conv"][layer].input[1]
    tensor = next(each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.roll(numpy_helper.to_array(tensor), 1, 0), name))
    with pytest.raises(
        ExportError, match=r"failed: its (logits|features|maps) and PyTorch's differ"
    ):
        build_and_gate("fused-cpu", model, tmp_path / "corrupt")


def test_a_wrong_opacity_fails_the_gate(tmp_path):
    model = to_onnx(with_opacity(random_network("covid_densenet")), CANVAS)
    assert 0 < build_and_gate("fused-cpu", model, tmp_path / "sound")["opacity"] < 0.002
    bias = model.graph.initializer[-1]
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 0.03, bias.name))
    with pytest.raises(ExportError, match="its opacity and PyTorch's differ"):
        build_and_gate("fused-cpu", model, tmp_path / "shifted")


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_8_bits_pass_their_own_gate_and_are_never_chosen_unasked(path, tmp_path):
    checkpoint = Checkpoint.load(path)
    model = to_onnx(checkpoint.network, checkpoint.canvas)
    wide, narrow = (
        build_and_gate(name, model, tmp_path / name) for name in ("fused-cpu", "fused-cpu-int8")
    )
    assert narrow["maps"] > 2 * wide["maps"]
    assert "fused-cpu-int8" not in engines.usable()


@pytest.fixture
def broken_gpu(monkeypatch, tmp_path):
    """An export on a machine whose GPU engines seem usable, until they are built."""

    def build(model, path):
        raise AssertionError("no kernel image")

    monkeypatch.setattr(nvidia, "unavailable", lambda *_: "a driver that is too old")
    monkeypatch.setattr(engines, "unavailable", lambda name: None)
    monkeypatch.setattr(engines, "usable", lambda: list(ENGINES)[:3])
    monkeypatch.setitem(engines._BUILDERS, "tensorrt", build)
    monkeypatch.setitem(engines._BUILDERS, "fused-gpu", lambda model, path: path.touch())
    model = tiny_model()
    return lambda name: build_and_gate(name, model, tmp_path / name) and name


def test_a_failed_engine_gives_way_to_the_next(broken_gpu, caplog):
    assert engines.with_best_engine(None, broken_gpu) == "fused-cpu"
    first, second = caplog.messages
    assert first == (
        "the tensorrt engine of tiny failed: AssertionError: no kernel image. "
        "Moving on to the fused-gpu engine."
    )
    assert second.endswith("Moving on to the fused-cpu engine.")


def test_a_named_engine_never_gives_way(broken_gpu):
    with pytest.raises(ExportError, match=r"no kernel image. Nothing was .*--engine fused-gpu"):
        engines.with_best_engine("tensorrt", broken_gpu)


def test_nan_fails_the_gate():
    outputs = Outputs(*(np.ones(shape, "f") for shape in [(2, 3), (2, 8), (2, 3, 1, 1)]))

    class Broken:
        def run(self, canvases):
            return Outputs(*(array[: len(canvases)] * np.nan for array in outputs))

    with pytest.raises(ExportError, match="nan"):
        gate.check(Broken(), gate.Reference(np.zeros((2, 4, 4), np.uint8), outputs))
