import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

from covidnets.engines import INPUT, Outputs
from covidnets.errors import ExportError
from covidnets.export import gate
from covidnets.export.engines import build_and_gate
from covidnets.export.to_onnx import to_onnx
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.architectures import ARCHITECTURES
from tests.models import CANVAS, random_network


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_rewrites_are_exact_on_an_odd_canvas(architecture):
    size = CanvasSize(67, 93)
    model = to_onnx(random_network(architecture, size=size), size)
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
        ExportError, match=r"nothing was published: its (logits|features|maps) differ"
    ):
        build_and_gate("fused-cpu", model, tmp_path / "corrupt")


def test_nan_fails_the_gate():
    outputs = Outputs(*(np.ones(shape, "f") for shape in [(2, 3), (2, 8), (2, 3, 1, 1)]))

    class Broken:
        def run(self, canvases):
            return Outputs(*(array[: len(canvases)] * np.nan for array in outputs))

    with pytest.raises(ExportError, match="nan"):
        gate.check(Broken(), gate.Reference(np.zeros((2, 4, 4), np.uint8), outputs))
