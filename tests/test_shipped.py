"""The shipped weights, as a new user meets them."""

import json

import numpy as np
import pytest

from covidnets import Client
from covidnets.networks.checkpoint import load_ensemble
from covidnets.repository import Repository
from covidnets.training.data.folders import find_folders
from covidnets.training.data.split_file import read_split
from covidnets.weights import SHIPPED
from tests.models import pytorch_probabilities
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


def test_the_calibration_kept_to_its_allowances(shipped):
    measured = Repository(shipped).current().calibration().validation
    assert measured["studies_uncertain"] <= 0.15 * measured["studies"]
    assert measured["slices_turned_away"] <= 0.01 * measured["slices"]


def test_published_slices_are_served_as_pytorch_classifies_them(shipped, real_data):
    with Client() as client:
        slices = client.predict(real_data / "as-published").slices
    served = np.array([list(each.probabilities.values()) for each in slices])
    expected = pytorch_probabilities(SHIPPED, [each.source.read() for each in slices])
    assert served == pytest.approx(expected, abs=0.01)
    assert len(slices) == 24
    assert np.mean([f"/{each.label}" in each.path.lower() for each in slices]) > 0.7


def test_the_weights_know_their_training_slices_and_none_is_held_out(real_data):
    entries = read_split(
        real_data / "sars-cov-2-ct-split.csv", find_folders(real_data / "sars-cov-2-ct")
    )
    checkpoints = load_ensemble(SHIPPED)
    for entry in entries:
        first = next(entry.folder.readable()).digest
        for checkpoint in checkpoints:
            assert (first in checkpoint.training_slices) == (not entry.test and entry.fold != 0)
