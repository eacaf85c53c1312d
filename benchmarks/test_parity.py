"""Served probabilities against FP32 PyTorch, on every test slice and at varying batch sizes."""

import os
import random
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks.stopwatch import replayed, report
from covidnets.imaging.canvas import CanvasSize
from covidnets.protocol import MAX_BATCH, REFUSAL_AS_ROW
from covidnets.training.data.folders import find_folders, read_folders
from covidnets.training.data.split_file import read_split
from covidnets.weights import SHIPPED
from tests.models import canvases_of, pytorch_probabilities
from tests.servers import inputs_of, rows


@replayed
def test_parity(benchmark, server):
    data = Path(os.environ.get("COVIDNETS_TEST_DATA") or pytest.skip("needs COVIDNETS_TEST_DATA"))
    entries = read_split(data / "sars-cov-2-ct-split.csv", find_folders(data / "sars-cov-2-ct"))
    files = [
        source.read()
        for _, source, _ in read_folders([each.folder for each in entries if each.test])
    ]
    rng, served, started = random.Random(0), [], time.perf_counter()
    while len(served) < len(files):
        batch = files[len(served) :][: rng.choice([1, 2, 3, 5, 8, 13, 32, MAX_BATCH])]
        answer = server.grpc.infer(
            "covidnets", inputs_of({"IMAGE": rows(batch)}), parameters={REFUSAL_AS_ROW: True}
        )
        for file, found in zip(batch, answer.as_numpy("PROBABILITIES"), strict=True):
            # The screen turned it away, but the networks must agree on it all the same.
            if found[0] < 0:
                canvas = canvases_of([file], CanvasSize())
                (found,) = server.infer("covidnets_canvas", CANVAS=canvas).as_numpy("PROBABILITIES")
            served.append(found)
    seconds = time.perf_counter() - started
    worst = float(np.abs(served - pytorch_probabilities(SHIPPED, files)).max())
    figures = {f"largest difference from PyTorch on {len(files)} test slices": worst}
    report(benchmark, [seconds], "figures", figures=figures)
    assert worst <= 0.01
