"""The training loop: seeded step by step, so that a resumed run ends with the same weights."""

import ctypes
import io
import logging
import math
import platform
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from covidnets.errors import DataError
from covidnets.files import write_atomically
from covidnets.networks.architectures import Network
from covidnets.training import ranks
from covidnets.training.data.examples import Examples, best_device, score
from covidnets.training.feed import Feed
from covidnets.training.loss import loss_of
from covidnets.training.recipes import Recipe

log = logging.getLogger(__name__)

_SAVE_EVERY_SECONDS = 60
_WARM_UP_SHARE = 0.05
_VALIDATIONS = 5


@dataclass(frozen=True)
class SavedState:
    """Where an unfinished run is kept. `run` names its data and settings."""

    path: Path
    run: str

    def save(self, step: int, network: Network, optimiser: torch.optim.Optimizer) -> None:
        buffer = io.BytesIO()
        states = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
        torch.save({"run": self.run, "step": step, **states}, buffer)
        write_atomically(self.path, buffer.getvalue())

    def restore(self, network: Network, optimiser: torch.optim.Optimizer) -> int:
        """The step to go on from."""
        if not self.path.exists():
            return 0
        state = torch.load(self.path, "cpu", weights_only=True)
        if state["run"] != self.run:
            raise DataError(
                f"{self.path} is an unfinished run with other data or settings. "
                "Finish it with the command and release that began it, or choose another --output."
            )
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        log.info("%s: resuming at step %d", network.architecture, state["step"])
        return int(state["step"])


def fit(
    network: Network,
    training: Examples,
    validation: Examples | None,
    recipe: Recipe,
    seed: int,
    state: SavedState,
) -> None:
    """Train in place, going on from `state` if an earlier run left one."""
    device = best_device()
    _reuse_freed_memory()
    # Older GPUs only emulate bfloat16, more slowly than they run FP32.
    mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    torch.backends.cudnn.benchmark = True
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    feed, optimiser = Feed(training, recipe, seed, device), _optimiser(network, recipe)
    first = state.restore(network, optimiser)
    rank = ranks.rank()
    model = nn.parallel.DistributedDataParallel(network) if ranks.world_size() > 1 else network

    saved = time.monotonic()
    losses = []
    steps, epochs = len(feed), math.ceil(recipe.epochs)
    bar = tqdm(
        range(first, steps), network.architecture, steps, initial=first, disable=bool(rank) or None
    )
    for step in bar:
        for group in optimiser.param_groups:
            group["lr"] = recipe.learning_rate * _schedule((step + 0.5) / steps)
        batch = feed.batch(step)
        network.train()
        network.frozen.train(recipe.update_frozen_statistics)
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            logits = model(batch.images.flatten(0, 1)).unflatten(0, batch.images.shape[:2])
        loss = loss_of(logits.float(), batch, training.classes, recipe)
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        if rank:
            continue
        losses.append(loss.detach())

        epoch = (step + 1) * epochs // steps
        if epoch > step * epochs // steps:
            done = f"{epoch * recipe.epochs / epochs:.3g}/{recipe.epochs:g}"
            line = f"epoch {done}, loss {torch.stack(losses).mean():.3f}"
            # Validation costs a tenth of an epoch, so a run has only a few.
            if validation and epoch * _VALIDATIONS % epochs < _VALIDATIONS:
                answers = score(network, validation.canvases, feed.scale(step))[0].argmax(1)
                line += f", validation accuracy {(answers == validation.labels.numpy()).mean():.1%}"
            with bar.external_write_mode():
                log.info("%s: %s", network.architecture, line)
            losses.clear()
        if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
            state.save(step + 1, network, optimiser)
            saved = time.monotonic()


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
