"""The GPU benchmarks and the tuner, as far as they go without a GPU."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.gpu import __main__ as first_run
from benchmarks.gpu import costs, sides, tables, tune
from covidnets.engines.fused_gpu.tiles import SETTINGS, Tile, shipped_tiles
from tests.gpu import rehearsal


def test_the_pytorch_peer_computes_the_network(pretend_gpu, monkeypatch):
    monkeypatch.setattr("torch.backends.cudnn.benchmark", False)
    member = rehearsal.tiny_member()
    tensors = member.tensors(5)
    sides.pytorch(member, 5, None)(*tensors)
    np.testing.assert_allclose(tensors[1], member.reference.outputs.logits, atol=0.005)


def test_the_compiled_peer_takes_its_weights_as_constants(pretend_gpu, monkeypatch):
    taken, real = [], torch.compile

    def backend(graph, inputs, **_):
        taken.append(len(inputs))
        return graph

    monkeypatch.setattr("torch.backends.cudnn.benchmark", False)
    monkeypatch.setattr(torch, "compile", partial(real, backend=backend))
    member = rehearsal.tiny_member()
    sides.torch_compile(member, 2, None)(*member.tensors(2))
    assert taken == [1]


def test_costs_count_what_a_launch_cannot_avoid(pretend_gpu):
    pytest.importorskip("triton")
    schedule = rehearsal.tiny_member().schedule()
    bottleneck, pixels = schedule.launches[2], 4 * 5
    weights = 9 * 32 * 32 + 2 * 32 * 128
    assert costs.multiply_adds(schedule, bottleneck) == pixels * weights
    assert costs.bytes_moved(schedule, bottleneck, 3) == 2 * (
        3 * pixels * (32 + 32 + 128) + weights
    )


def test_each_side_is_compared_at_its_best_batch():
    times = {"fused-gpu": {1: 0.0004, 64: 0.002}, "a": {1: 0.001, 32: 0.004}, "b": {64: 0.005}}
    results = [
        {"table": "race", "gpu": "G", "side": side, "batch": batch, "seconds": seconds}
        for side, own in times.items()
        for batch, seconds in own.items()
    ]
    assert tables.render(results)[-5:] == [
        "| fused-gpu | 32,000 | 64 | 0.400 |",
        "| a | 8,000 | 32 | 1.000 |",
        "| b | 12,800 | 64 | not run |",
        "fused-gpu has 2.50x the throughput of the fastest peer run, b",
        "fused-gpu has 2.50x the batch-1 speed of the fastest peer run, a",
    ]


def test_training_speeds_get_a_table_of_their_own():
    result = {"table": "training", "gpu": "G", "network": "n", "batch": 64, "rate": 4100.4}
    assert tables.render([result | {"recipe": "r"}])[-2:] == [
        "|---" * 4 + "|",
        "| n | r | 64 | 4,100 |",
    ]


def test_the_search_reaches_a_distant_best_from_every_shipped_tile():
    goal = Tile(256, 32, 128, 8, 5, 168)

    def cost(tile):
        return 1 + sum(abs(np.log2(a / b)) for a, b in zip(tile, goal, strict=True))

    for regimes in json.loads(SETTINGS.read_text()).values():
        for tile in (tile for tiles in regimes.values() for tile in tiles.values()):
            climb = tune.Climb(Tile(*tile))
            while climb.untried():
                climb.step(cost)
            assert climb.tile == goal


def test_tuning_adds_this_gpus_tiles_and_keeps_the_others(interpreter, tmp_path):
    path = shutil.copy(SETTINGS, tmp_path / "tiles.json")
    kept = Tile(64, 32, 32, 4, 2, 255)
    tune.save(path, "sm_89", 1, "1x1 4x5 32-32", kept)
    interpreter(rehearsal.tune_tiny, path)
    small, large = (shipped_tiles("sm_89", path)("1x1", "1x1 4x5 32-32", size) for size in (1, 32))
    assert (small, large.pixels, large.stages) == (kept, 32, 3)
    before, after = (json.loads(file.read_text()) | {"sm_89": None} for file in (SETTINGS, path))
    assert after == before


def test_the_speed_benchmarks_run_through_to_their_tables(interpreter, tmp_path):
    lines = interpreter(rehearsal.benchmark_tiny, tmp_path)
    assert lines.count("| fused-gpu | 1,000 | 1 | 1.000 |") == 2
    assert "| pytorch | 1,000 | 1 | 1.000 |" in lines
    assert sum(line.startswith("| tiny: ") for line in lines) == 4


def test_a_part_that_fails_crashes_or_hangs_costs_only_its_own_results(tmp_path):
    scripts = {
        "fails": "raise ValueError('wrong numbers')",
        "crashes": "import os; print('so far'); os.kill(os.getpid(), 9)",
        "hangs": "import time; time.sleep(600)",
        "skips": "print('3 skipped in 0.1s')",
        "works": "print('| a table |')",
    }
    parts = [
        first_run.Part(name, ["-c", script], minutes=0.01 if name == "hangs" else 2)
        for name, script in scripts.items()
    ]
    assert not first_run.run(parts, tmp_path / "new" / "results.md")
    results = (tmp_path / "new" / "results.md").read_text()
    for wanted in [
        "| fails | failed with status 1 |",
        "| crashes | failed with status -9 |",
        "| hangs | stopped at its time limit |",
        "| skips | skipped |",
        "| works | passed |",
        "ValueError: wrong numbers",
        "so far",
        "| a table |",
    ]:
        assert wanted in results
    assert first_run.run(parts[-1:], tmp_path / "results.md")
