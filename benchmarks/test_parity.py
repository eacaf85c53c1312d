"""Served probabilities against FP32 PyTorch, on every test slice and at varying batch sizes."""

import random
import time

import numpy as np
import pytest

from benchmarks.slices import labelled_sources
from benchmarks.stopwatch import replayed, report
from covidnets.imaging.canvas import CanvasSize
from covidnets.protocol import MAX_BATCH, REFUSAL_AS_ROW
from covidnets.weights import SHIPPED
from tests.models import canvases_of, pytorch_probabilities
from tests.servers import inputs_of, rows


@replayed
def test_parity(benchmark, server):
    files = [source.read() for source, _ in labelled_sources(test=True)]
    if not files:
        pytest.skip("needs COVIDNETS_TEST_DATA")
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
