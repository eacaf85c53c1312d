"""Our training loop against a plain torchvision loop with the same frozen layers, at full size."""

import io
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle
from multiprocessing import get_context
from statistics import median
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from benchmarks.load import pictures
from benchmarks.stopwatch import replayed, report
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.architectures import IMAGENET_MEAN, IMAGENET_STD, Network
from covidnets.server.cores import available_cores
from covidnets.training import loop
from covidnets.training.data.examples import load_examples
from covidnets.training.data.folders import Folder
from covidnets.training.data.split_file import Entry
from covidnets.training.feed import Feed
from covidnets.training.recipes import RECIPES
from covidnets.training.scoring import best_device
from tests.models import CLASSES, PAIR

ROUNDS = 3
# One view of each slice, as the plain loop has.
RECIPE = replace(RECIPES["default"], consistency=0)
BATCH = RECIPE.batch_size
# On a CPU, loader processes would only take cores from the network.
SLICES, WORKERS = (7680, available_cores()) if torch.cuda.is_available() else (BATCH, 0)


def plain_epoch(architecture, _):
    network, device = Network(architecture, 3).to(best_device()), best_device()
    optimiser = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad])
    transform = v2.Compose(
        [
            *(
                v2.Resize((253, 349)),
                v2.RandomAffine(10, (0.03, 0.03), (0.9, 1.1)),
                v2.RandomHorizontalFlip(),
            ),
            *(v2.ColorJitter(0.2, 0.2), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)),
            v2.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    files = [pictures()[index % len(pictures())] for index in range(SLICES)]

    def collate(batch):
        return torch.stack(
            [transform(Image.open(io.BytesIO(file)).convert("RGB")) for file in batch]
        )

    started = time.perf_counter()
    for images in torch.utils.data.DataLoader(
        files,
        BATCH,
        shuffle=True,
        collate_fn=collate,
        num_workers=WORKERS,
        multiprocessing_context="fork" if WORKERS else None,
    ):
        logits = network.classifier(network.trunk(images.to(device)).mean((2, 3)))
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(BATCH, device=device) % 3)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        loss.item()
    return time.perf_counter() - started


def our_epoch(architecture, folder, recipe=RECIPE):
    patients = [Entry(Folder(folder / name, name, name), name, False) for name in CLASSES]
    for patient in patients:
        patient.folder.path.mkdir(exist_ok=True)
        for index, file in zip(range(64), cycle(pictures())):
            (patient.folder.path / f"{index}.png").write_bytes(file)
    examples = load_examples(patients, CLASSES, CanvasSize(), "training")
    recipe = replace(recipe, epochs=SLICES / len(examples), scales=(1,))
    network = Network(architecture, 3)
    (folder / "state").unlink(missing_ok=True)  # Or a slow round would resume the last one.
    # A run sets up its feed once, however many epochs it has.
    with patch.object(loop, "Feed", return_value=Feed(examples, recipe, 0, best_device())):
        started = time.perf_counter()
        loop.fit(network, examples, None, recipe, 0, loop.SavedState(folder / "state", ""))
    network.classifier.bias.cpu()  # Waits for a GPU.
    return time.perf_counter() - started


@replayed
@pytest.mark.parametrize("architecture", PAIR)
def test_epoch(benchmark, tmp_path, architecture):
    # A process each, since our loop changes how its process allocates memory.
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as first,
        ProcessPoolExecutor(1, get_context("spawn")) as second,
    ):
        sides = (first, our_epoch), (second, plain_epoch)
        rounds = [
            [pool.submit(epoch, architecture, tmp_path).result() for pool, epoch in sides]
            for _ in range(1 + ROUNDS)
        ]
    ours, plain = zip(*rounds[1:], strict=True)
    figures = {
        f"training {architecture}, slices/s": SLICES / median(ours),
        f"training {architecture}, times a plain loop": median(plain) / median(ours),
    }
    report(benchmark, ours, "figures", figures=figures)
