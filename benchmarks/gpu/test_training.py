"""Training on one GPU, with each recipe's augmentation, at the full canvas size."""

from dataclasses import replace

import pytest
import torch

from benchmarks.stopwatch import replayed, report
from benchmarks.test_training import ROUNDS, SLICES, our_epoch
from covidnets.training.recipes import RECIPES
from tests.models import PAIR


@replayed
@pytest.mark.skipif(not torch.cuda.is_available(), reason="training: PyTorch finds no GPU")
@pytest.mark.parametrize(
    ("recipe", "batch"),
    [(name, batch) for name in RECIPES for batch in (RECIPES[name].batch_size, 128)],
)
@pytest.mark.parametrize("architecture", PAIR)
def test_training(benchmark, tmp_path, architecture, recipe, batch):
    settings = replace(RECIPES[recipe], batch_size=batch)
    # CUDA loads its kernels in the first round.
    seconds = [our_epoch(architecture, tmp_path, settings) for _ in range(1 + ROUNDS)][1:]
    facts = {"table": "training", "gpu": torch.cuda.get_device_name(), "network": architecture}
    report(
        benchmark,
        seconds,
        "training",
        recipe=recipe,
        batch=batch,
        rate=SLICES * ROUNDS / sum(seconds),
        **facts,
    )
