"""Slices/s and latency through Triton on this GPU, from files and from ready-made canvases."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton

from benchmarks.load import drive, pictures
from benchmarks.stopwatch import replayed, report
from covidnets.engines import usable
from covidnets.errors import UsageError
from covidnets.imaging.canvas import CanvasSize
from covidnets.server.binary import find_triton
from tests.models import canvases_of
from tests.servers import inputs_of, rows

REQUESTS = 500
# Slices in a request, and callers at once: no more than one preprocessor admits.
LOADS = [(1, 1), (1, 32), (32, 4)]


@pytest.fixture(scope="module")
def url(request):
    if usable()[0] == "fused-cpu":
        pytest.skip("through Triton: no GPU engine can run here")
    try:
        find_triton()
    except UsageError as error:
        pytest.skip(f"through Triton: {error}")
    return request.getfixturevalue("server").url


@replayed
@pytest.mark.parametrize(("batch", "callers"), LOADS)
@pytest.mark.parametrize("model", ["covidnets", "covidnets_canvas"])
def test_through_triton(benchmark, url, model, batch, callers):
    requests = []
    for first in range(len(pictures())):
        files = [pictures()[(first + row) % len(pictures())] for row in range(batch)]
        if model == "covidnets":
            requests.append(inputs_of({"IMAGE": rows(files)}))
        else:
            requests.append(inputs_of({"CANVAS": canvases_of(files, CanvasSize())}))
    wanted = [triton.InferRequestedOutput("PROBABILITIES")]

    @contextmanager
    def connect():
        with triton.InferenceServerClient(url) as client:
            yield lambda inputs: client.infer(model, inputs, outputs=wanted)

    drive(connect, requests, REQUESTS // 10, callers)
    seconds, total = drive(connect, requests, REQUESTS, callers)
    p50, p99 = 1e3 * np.percentile(seconds, (50, 99))
    facts = {"table": "server", "gpu": torch.cuda.get_device_name(), "model": model}
    figures = {"rate": batch * REQUESTS / total, "p50": p50, "p99": p99}
    report(benchmark, seconds, "server", batch=batch, callers=callers, **facts, **figures)
