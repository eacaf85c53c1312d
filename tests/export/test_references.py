"""Exporting the shipped checkpoints from what PyTorch said about them."""

import shutil
import subprocess
import sys
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from covidnets.errors import DataError, ExportError
from covidnets.export import gate, publish, references
from covidnets.export.references import Traced
from covidnets.export.to_onnx import reference_outputs
from covidnets.files import sha256_of
from covidnets.networks.checkpoint import Checkpoint
from covidnets.repository import Repository
from covidnets.verdict.calibration import Calibration
from covidnets.weights import FOLDER, MODELS, SHIPPED, calibration_name, checkpoints_in
from tests.servers import run

WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; "
    "from covidnets.commands.main import main; sys.exit(main())"
)


def export_without_torch(root, *options):
    command = ["export", "--engine=fused-cpu", "--repository", root, *options]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *command], check=True)
    return Repository(root).current()


def calibration_of(checkpoints):
    return checkpoints[0].with_name(calibration_name(map(sha256_of, checkpoints)))


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("*.safetensors")), ids=lambda path: path.stem)
def test_the_references_are_what_pytorch_says_today(path):
    advice = "run `make references`"
    stored, fresh = Traced.shipped(path), Traced.by_pytorch(path)
    assert stored is not None, advice
    assert msgspec.structs.replace(stored, reference=fresh.reference) == fresh, advice
    # Processors round differently, in drawing the canvases too.
    reference, today = map(gate.Reference.unpack, (stored.reference, fresh.reference))
    assert np.abs(reference.canvases.astype(int) - today.canvases).mean() < 0.1, advice
    outputs = reference_outputs(Checkpoint.load(path).network, reference.canvases)
    assert max(gate.differences(outputs, reference.outputs).values()) < 1e-4, advice


@pytest.mark.parametrize("model", MODELS)
def test_each_shipped_model_is_exported_and_gated_without_torch(tmp_path, model):
    checkpoints = checkpoints_in(MODELS[model])
    version = export_without_torch(tmp_path, "--model", model)
    assert [member.weights_sha256 for member in version.model.members] == [
        *map(sha256_of, checkpoints)
    ]
    assert version.model.calibration_sha256 == sha256_of(calibration_of(checkpoints))
    assert all(0 < found["features"] < 0.01 for found in version.manifest.parity.values())


def test_a_sites_calibration_is_exported_without_torch_and_served(tmp_path):
    own, root = tmp_path / "site.calibration", tmp_path / "repository"
    replace(Calibration.load(calibration_of(SHIPPED)), validation={"studies": 50}).save(own)
    version = export_without_torch(root, "--calibration", own)
    assert version.model.calibration_sha256 == sha256_of(own)
    assert version.model.id in run("demo", "--repository", root).stderr


def test_a_calibration_of_other_weights_is_refused(tmp_path, checkpoints):
    with pytest.raises(DataError, match="fitted for other weights"):
        publish.export(Repository(tmp_path), checkpoints, calibration=calibration_of(SHIPPED))
    assert Repository(tmp_path).current() is None


def test_a_reference_belongs_to_the_weights_not_to_their_name(tmp_path, checkpoints):
    assert checkpoints[0].name == SHIPPED[0].name
    assert Traced.shipped(checkpoints[0]) is None
    assert Traced.shipped(shutil.copyfile(SHIPPED[1], tmp_path / "copy")) == Traced.shipped(
        SHIPPED[1]
    )


def test_a_graph_that_departs_from_the_reference_is_not_published(
    tmp_path, monkeypatch, checkpoints
):
    monkeypatch.setattr(references, "FOLDER", tmp_path)
    checkpoint = shutil.copy(checkpoints[1], tmp_path / "network.safetensors")
    references.write_references()
    traced = Traced.shipped(checkpoint)
    traced.outline.mean = (0.0, 0.0, 0.0)
    checkpoint.with_suffix(references.SUFFIX).write_bytes(msgspec.msgpack.encode(traced))
    with pytest.raises(ExportError, match="PyTorch's differ"):
        publish.export(Repository(tmp_path / "repository"), [checkpoint], "fused-cpu")
