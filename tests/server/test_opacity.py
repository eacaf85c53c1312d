"""The opacity output, from checkpoints to the real Triton's answers."""

import json

import numpy as np
import pytest
import torch

from covidnets.networks.checkpoint import Checkpoint
from tests import models
from tests.servers import Server

FILES = [models.picture(seed) for seed in range(8)]


def records_and_maps(server, *files):
    answer = server.classify(*files)
    return list(map(json.loads, answer.as_numpy("RECORD")[:, 0])), answer.as_numpy("OPACITY_MAP")


def test_it_is_the_clipped_mean_of_the_members_that_have_it(tmp_path):
    canvases, shares, paths = torch.from_numpy(models.canvases_of(FILES)), [], []
    for seed in range(3):
        network = models.random_network("covid_densenet", seed).requires_grad_(False)
        if seed:
            features = network.features(canvases)
            linear = network.opacity = torch.nn.Linear(1024, 1).requires_grad_(False)
            linear.weight /= linear(features).std()
            linear.bias += 0.5 - linear(features).mean()
        paths.append(tmp_path / f"{seed}.safetensors")
        Checkpoint(network, models.CLASSES, models.CANVAS).save(paths[-1])
        if (saved := Checkpoint.load(paths[-1]).network.requires_grad_(False)).opacity:
            shares.append(saved.opacity(saved.features(canvases))[:, 0].numpy())
    wanted = 100 * np.mean(shares, 0)
    assert wanted.min() < 0 < np.median(wanted) < 100 < wanted.max()

    models.export(tmp_path / "repository", paths)
    with Server(tmp_path / "repository") as server:
        (*records, refused), maps = records_and_maps(server, *FILES, b"no picture")
    found = [record["opacity_percent"] for record in records]
    assert found == pytest.approx(wanted.clip(0, 100), abs=1)
    assert maps[:-1].mean((1, 2)) == pytest.approx(wanted, abs=1)
    assert "opacity_percent" not in refused
    assert (maps[-1] == -1).all()


def test_a_model_without_it_gives_none(server):
    (record,), maps = records_and_maps(server, FILES[0])
    assert (record["status"], "opacity_percent" in record) == ("ok", False)
    assert maps.tolist() == [[[-1] * 3] * 2]
    assert (
        server.infer("covid_resnet", CANVAS=models.canvases_of(FILES)).as_numpy("OPACITY") is None
    )
