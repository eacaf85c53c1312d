"""The shipped weights, as a new user meets them."""

import json

import numpy as np
import pydicom
import pytest
from scipy.interpolate import interp1d

from covidnets import Client
from covidnets.export.publish import export
from covidnets.networks.checkpoint import Checkpoint
from covidnets.repository import Repository
from covidnets.training.data.data_sets import read_data_sets
from covidnets.training.data.slice_table import read_slice_table
from covidnets.weights import FOLDER, MODELS, SHIPPED
from tests.models import pytorch_probabilities
from tests.samples import nifti_image
from tests.servers import run


def test_the_demo_labels_a_phantom_and_calls_it_synthetic(shipped):
    result = run("demo", "--format=json", "--study-per-folder")
    document = json.loads(result.stdout)
    assert "synthetic" in result.stderr
    assert document["slices"][0]["label"] in ("covid", "healthy", "other")
    assert document["studies"][0]["calibrated"]
    assert Repository(shipped).numbers() == [1], "only the first use exports"


def test_doctor_finds_this_machine_able_to_serve(shipped):
    result = run("doctor")
    assert (result.returncode, "version 1" in result.stdout) == (0, True)


@pytest.fixture(scope="module", params=MODELS)
def client(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    export(Repository(root), MODELS[request.param], "fused-cpu")
    with Client(repository=root) as client:
        yield client


def test_patients_that_were_not_trained_on_are_told_apart(client, real_data):
    """Always giving one answer would score a third, and the screen must not make that easier."""
    entries = read_slice_table(real_data / "outside/slices.csv")
    held_out = [it.folder for it in entries if it.fold == 0 and it.folder.source == "cc-ccii"]
    for label in ("covid", "healthy", "other"):
        folders = [folder.path for folder in held_out if folder.label == label][:6]
        prediction = client.predict(folders, study_per_folder=True)
        assert np.mean([each.label == label for each in prediction.slices]) > 0.75
        assert [study.label for study in prediction.studies].count(label) >= 5


def test_opacity_follows_the_radiologists_estimates(client, real_data):
    entries = read_slice_table(real_data / "outside/slices.csv")
    marks = [
        it.folder.marks for it in entries if it.fold == 0 and it.folder.source == "per-covid-19"
    ]
    wanted = {str(path): mark.opacity_percent for each in marks for path, mark in each.items()}
    slices = [each for each in client.predict(list(wanted)[::3]).slices if each.label]
    found, estimates = np.array([(each.opacity_percent, wanted[each.path]) for each in slices]).T
    best_constant = np.abs(estimates - np.median(estimates)).mean()
    assert np.abs(found - estimates).mean() < best_constant / 2


def test_scanner_series_get_their_verdicts_but_a_clear_part_of_one_does_not(client, real_data):
    root = real_data / "dicom/covid-ct-md"
    labels = [client.predict(root / name).studies[0].label for name in ("covid", "normal")]
    assert labels == ["covid", "healthy"]
    files = sorted((root / "covid").iterdir())
    for count in (3, 4):
        (study,) = client.predict(files[:count]).studies
        assert (study.label, study.complete) == ("uncertain", False)
    assert client.predict(files[4]).slices[0].label == "covid", "the first patch of ground glass"


@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize("kind", ["nearest", "linear"])
def test_the_normal_series_is_healthy_when_its_slices_are_thin(client, real_data, step, kind):
    files = (real_data / "dicom/covid-ct-md/normal").iterdir()
    series = sorted(map(pydicom.dcmread, files), key=lambda each: each.ImagePositionPatient[2])
    levels = np.array([each.ImagePositionPatient[2] for each in series], float)
    values = [each.pixel_array + np.float32(each.RescaleIntercept) for each in series]
    thin = interp1d(levels, values, kind, axis=0)(np.arange(levels[0], levels[-1], step))
    volume = nifti_image(thin.round().astype(np.int16), step).to_bytes()
    (study,) = client.predict(volume).studies
    assert (study.label, study.complete) == ("healthy", True)


def test_the_pneumonia_series_gets_no_wrong_class(client, real_data):
    (study,) = client.predict(real_data / "dicom/covid-ct-md/pneumonia").studies
    assert study.label in ("other", "uncertain")


def test_published_slices_are_served_as_pytorch_classifies_them(shipped, real_data):
    with Client() as client:
        slices = client.predict(real_data / "as-published").slices
    served = np.array([list(each.probabilities.values()) for each in slices])
    expected = pytorch_probabilities(SHIPPED, [each.source.read() for each in slices])
    assert served == pytest.approx(expected, abs=0.01)
    assert len(slices) == 24


def test_the_weights_know_their_training_slices_and_none_is_held_out(real_data):
    data = [real_data / "sars-cov-2-ct", real_data / "outside/slices.csv"]
    checkpoints = [Checkpoint.load(path) for path in FOLDER.rglob("*.safetensors")]
    assert len(checkpoints) == 3
    for entry in read_data_sets(data, [real_data / "sars-cov-2-ct-split.csv"]):
        slices = list(entry.folder.readable())
        digests = [each.digest for each in slices]
        for checkpoint in checkpoints:
            known = [digest in checkpoint.training_slices for digest in digests]
            if entry.test or entry.fold == 0:
                assert not any(known)
            elif slices[0].slice.position is None:
                assert all(known)
            else:
                # A whole scan's ends depend on the screen, which is newer than the weights.
                assert np.mean(known) > 0.8
