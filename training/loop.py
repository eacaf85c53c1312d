"""The training loop: seeded step by step, so that a resumed run ends with the same weights."""

import ctypes
import hashlib
import io
import math
import platform
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from covidnets.errors import DataError
from covidnets.files import write_atomically
from covidnets.training.augment import augment
from covidnets.training.networks import Network
from covidnets.training.recipes import Recipe

_SAVE_EVERY_SECONDS = 60
_WARM_UP_SHARE = 0.05
_VALIDATIONS = 5


@dataclass(frozen=True)
class Examples:
    """Decoded slices, one row each."""

    canvases: Tensor
    boxes: Tensor
    labels: Tensor
    patients: Tensor

    def to(self, device: torch.device) -> "Examples":
        return Examples(*(column.to(device) for column in vars(self).values()))


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fit(
    network: Network,
    training: Examples,
    validation: Examples,
    recipe: Recipe,
    seed: int,
    state_path: Path,
) -> None:
    """Train in place, going on from `state_path` if an earlier run left it."""
    device = best_device()
    _reuse_freed_memory()
    run = _fingerprint(network, training, recipe, seed)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    training = training.to(device)
    optimiser = _optimiser(network, recipe)
    batches = _batches(training, recipe, seed)
    first = _resume(state_path, run, network, optimiser) if state_path.exists() else 0

    rng = torch.Generator(device)
    saved = time.monotonic()
    losses = []
    steps = len(batches)
    bar = tqdm(range(first, steps), network.architecture, steps, initial=first, disable=None)
    for step in bar:
        scale = recipe.scales[step * len(recipe.scales) // steps]
        for group in optimiser.param_groups:
            group["lr"] = recipe.learning_rate * _schedule((step + 0.5) / steps)
        rows = batches[step]
        rng.manual_seed(seed * steps + step)
        images = augment(
            training.canvases[rows], training.boxes[rows], recipe.augmentation, scale, rng
        )
        network.train()
        network.frozen.train(recipe.update_frozen_statistics)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(
                network(images), training.labels[rows], label_smoothing=recipe.label_smoothing
            )
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        losses.append(loss.detach())

        epoch = (step + 1) * recipe.epochs // steps
        if epoch > step * recipe.epochs // steps:
            line = f"epoch {epoch}/{recipe.epochs}, loss {torch.stack(losses).mean():.3f}"
            # Validation costs a tenth of an epoch, so a run has only a few.
            due = epoch * _VALIDATIONS % recipe.epochs < _VALIDATIONS
            if due and len(validation.labels):
                line += f", validation accuracy {_accuracy(network, validation, scale):.1%}"
            bar.write(f"{network.architecture}: {line}", sys.stderr)
            losses.clear()
        if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
            _save(state_path, run, step + 1, network, optimiser)
            saved = time.monotonic()


@torch.inference_mode()
def _accuracy(network: Network, examples: Examples, scale: float) -> float:
    network.eval()
    answers = []
    for canvases in examples.canvases.split(8):
        images = canvases.to(best_device()).unsqueeze(1).float()
        images = F.interpolate(images, scale_factor=scale, mode="bilinear", antialias=True)
        answers.append(network(images.squeeze(1)).argmax(1).cpu())
    return float((torch.cat(answers) == examples.labels).float().mean())


def _batches(examples: Examples, recipe: Recipe, seed: int) -> Tensor:
    """The rows of every step of the run."""
    rng = torch.Generator().manual_seed(seed)
    patients = examples.patients.cpu()
    count = len(patients)
    if recipe.balance_patients:
        weights = 1 / patients.bincount()[patients]
        order = torch.multinomial(weights, count * recipe.epochs, True, generator=rng)
    else:
        order = torch.cat([torch.randperm(count, generator=rng) for _ in range(recipe.epochs)])
    size = min(recipe.batch_size, count)
    return order[: len(order) // size * size].view(-1, size).to(examples.labels.device)


def _schedule(progress: float) -> float:
    return min(progress / _WARM_UP_SHARE, 1) * (1 + math.cos(math.pi * progress)) / 2


def _optimiser(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0},
    ]
    if recipe.optimiser == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    from timm.optim.lamb import Lamb

    # Without always_adapt, timm's LAMB is plain Adam for weights that have no decay.
    return Lamb(groups, always_adapt=True)


def _reuse_freed_memory() -> None:
    """Stop glibc from mapping every activation afresh, which costs a tenth of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _fingerprint(network: Network, examples: Examples, recipe: Recipe, seed: int) -> str:
    digest = hashlib.sha256(repr((network.architecture, asdict(recipe), seed)).encode())
    for column in vars(examples).values():
        digest.update(column.numpy().data)
    return digest.hexdigest()


def _save(
    path: Path, run: str, step: int, network: Network, optimiser: torch.optim.Optimizer
) -> None:
    buffer = io.BytesIO()
    states = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
    torch.save({"run": run, "step": step, **states}, buffer)
    write_atomically(path, buffer.getvalue())


def _resume(path: Path, run: str, network: Network, optimiser: torch.optim.Optimizer) -> int:
    state = torch.load(path, "cpu", weights_only=True)
    if state["run"] != run:
        raise DataError(
            f"{path} is an unfinished run with other data or settings. "
            "Repeat that command to finish it, or choose another --output."
        )
    network.load_state_dict(state["network"])
    optimiser.load_state_dict(state["optimiser"])
    print(f"{network.architecture}: resuming at step {state['step']}", file=sys.stderr)
    return int(state["step"])
