"""Latency by concurrency and by stage, of our own server or the one at COVIDNETS_BENCH_URL."""

import json
import os
from contextlib import nullcontext

import numpy as np
import pytest
import tritonclient.grpc as triton

from benchmarks.load import drive, pictures
from benchmarks.stopwatch import replayed, report
from covidnets.engines import OUTPUTS
from tests.servers import inputs_of, rows

REQUESTS = 100


@pytest.fixture(scope="module")
def client(request):
    url = os.environ.get("COVIDNETS_BENCH_URL") or request.getfixturevalue("server").url
    with triton.InferenceServerClient(url) as connection:
        yield connection


@pytest.fixture(scope="module")
def stages(client):
    """Each model's inputs, taken from what the stage before it makes of the pictures."""
    inputs = {}

    def run(model, **tensors):
        inputs.setdefault(model, []).append(inputs_of(tensors))
        return client.infer(model, inputs[model][-1])

    for file in pictures():
        model = json.loads(run("covidnets", IMAGE=rows([file])).as_numpy("MODEL").item())
        prepared = run("preprocess", IMAGE=rows([file]))
        tensors = {name: prepared.as_numpy(name) for name in ("DRAFT", "TICKET")}
        for index, member in enumerate(model["members"]):
            outputs = run(member["name"], CANVAS=prepared.as_numpy("CANVAS"))
            tensors |= {f"{name}_{index}": outputs.as_numpy(name) for name in OUTPUTS[:3]}
        run("combine", **tensors)
    return inputs


@replayed
@pytest.mark.parametrize("concurrency", [1, 2, 4, 8])
def test_latency(benchmark, client, stages, concurrency):
    """A stage is timed alone, as its own model, so the stages need not add up to the whole."""
    found, seconds = {}, {}
    for model, inputs in stages.items():
        call = nullcontext(lambda tensors, model=model: client.infer(model, tensors))
        seconds[model], total = drive(lambda call=call: call, inputs, REQUESTS, concurrency)
        found[model] = {f"p{q}": 1e3 * np.percentile(seconds[model], q) for q in (50, 95, 99)}
        found[model]["slices_per_s"] = REQUESTS / total
    report(benchmark, seconds["covidnets"], "latency", concurrency=concurrency, stages=found)
