"""Training on one GPU, with the default recipe's painting and augmentation, at full size."""

import pytest
import torch

from benchmarks.stopwatch import replayed, report
from benchmarks.test_training import BATCH, ROUNDS, SLICES, our_epoch
from tests.models import PAIR


@replayed
@pytest.mark.skipif(not torch.cuda.is_available(), reason="training: PyTorch finds no GPU")
@pytest.mark.parametrize("batch", [BATCH, 64, 128])
@pytest.mark.parametrize("architecture", PAIR)
def test_training(benchmark, tmp_path, architecture, batch):
    # cuDNN picks its kernels in the first round.
    seconds = [our_epoch(architecture, tmp_path, batch) for _ in range(1 + ROUNDS)][1:]
    facts = {"table": "training", "gpu": torch.cuda.get_device_name(), "network": architecture}
    report(
        benchmark, seconds, "training", batch=batch, rate=SLICES * ROUNDS / sum(seconds), **facts
    )
