"""The ensemble on one GPU: the fused engine against its peers, and each of its kernels."""

from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.gpu import costs, harness, sides
from covidnets import engines
from covidnets.engines import cuda
from covidnets.export.engines import build_and_gate
from covidnets.probability import softmax
from covidnets.protocol import MAX_BATCH

BATCHES = (1, 32, 64, 128)
# Shows that a side computes the network. It is not the gate, which no peer has to pass.
SAME_NETWORK = 0.05


def require(side):
    if reason := sides.unavailable(side):
        pytest.skip(f"{side}: {reason}")


def measure(benchmark, run, table, **facts):
    benchmark.group = table
    benchmark.pedantic(run, rounds=100, warmup_rounds=10)
    if benchmark.stats:
        facts["seconds"] = benchmark.stats.stats.median
        benchmark.extra_info |= facts | {"table": table, "gpu": torch.cuda.get_device_name()}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("side", sides.SIDES)
def test_race(benchmark, tmp_path, side, batch):
    """Both networks, one after the other, in one CUDA graph, from canvases already on the GPU."""
    require(side)
    # Dynamo compiles one function only so many times.
    torch.compiler.reset()
    members = harness.ensemble()
    calls = [
        partial(sides.SIDES[side](member, batch, tmp_path), *member.tensors(batch))
        for member in members
    ]
    run = harness.replayer(calls)
    for call in calls:
        call.args[1].fill_(torch.nan)
    torch.cuda.synchronize()
    run()
    for member, call in zip(members, calls, strict=True):
        found = softmax(call.args[1].cpu().numpy())
        wanted = np.resize(softmax(member.reference.outputs.logits), found.shape)
        assert np.abs(found - wanted).max() <= SAME_NETWORK
    measure(benchmark, run, "race", side=side, batch=batch)


@pytest.mark.parametrize("batch", [1, MAX_BATCH])
@pytest.mark.parametrize("side", [sides.FUSED, "tensorrt"])
def test_from_host_memory(benchmark, tmp_path, side, batch):
    """As the Python backend calls an engine, copies included."""
    require(side)
    calls = []
    for member in harness.ensemble():
        path = tmp_path / member.network.architecture
        build_and_gate(side, member.model, path)
        calls.append(partial(engines.load(side, path).run, member.canvases(batch)))
    measure(benchmark, lambda: [call() for call in calls], "host", side=side, batch=batch)


@pytest.mark.parametrize("batch", [1, cuda.CHUNK])
def test_kernels(benchmark, batch):
    """Times each launch alone. The benchmark's own figure is for all of them in a row."""
    require(sides.FUSED)
    peak_arithmetic, peak_bytes = costs.ceilings()
    calls, rows = [], []
    for member in harness.ensemble():
        schedule, tensors = member.schedule(), member.tensors(batch)
        workspace = schedule.workspace(batch)
        for launch in schedule.launches:
            calls.append(schedule.bind(launch, schedule.tile(launch, batch), workspace, tensors))
            seconds = harness.seconds(calls[-1])
            rows.append(
                {
                    "name": f"{member.network.architecture}: {schedule.name(launch)}",
                    "seconds": seconds,
                    "compute": batch
                    * costs.multiply_adds(schedule, launch)
                    / seconds
                    / peak_arithmetic,
                    "bandwidth": costs.bytes_moved(schedule, launch, batch) / seconds / peak_bytes,
                }
            )
    facts = {"launches": rows, "peak_arithmetic": peak_arithmetic, "peak_bytes": peak_bytes}
    measure(benchmark, harness.replayer(calls), "kernels", batch=batch, **facts)
