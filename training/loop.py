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
from torch import Tensor, nn
from tqdm import tqdm

from covidnets.errors import DataError
from covidnets.files import write_atomically
from covidnets.networks.architectures import Network
from covidnets.training import ranks
from covidnets.training.data.examples import Examples
from covidnets.training.feed import Feed
from covidnets.training.loss import loss_of
from covidnets.training.recipes import Recipe
from covidnets.training.scoring import best_device, quick_features, score

log = logging.getLogger(__name__)

_SAVE_EVERY_SECONDS = 60
_WARM_UP_SHARE = 0.05
_VALIDATIONS = 4
_VALIDATION_SAMPLE = 200
# Opacity is read to a few hundredths, where a logit's tenths hardly matter.
_OPACITY_PACE = 0.1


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
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    feed, optimiser = Feed(training, recipe, seed, device), _optimiser(network, recipe)
    first = state.restore(network, optimiser)
    rank = ranks.rank()
    model: nn.Module = _AllOutputs(network)
    if ranks.world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model)

    saved = time.monotonic()
    losses = []
    steps, epochs = len(feed), math.ceil(recipe.epochs)
    bar = tqdm(
        range(first, steps), network.architecture, steps, initial=first, disable=bool(rank) or None
    )
    for step in bar:
        progress = (step + 0.5) / steps
        for group in optimiser.param_groups:
            group["lr"] = recipe.learning_rate * group["pace"] * _schedule(progress)
        batch = feed.batch(step)
        network.train()
        network.frozen.train(recipe.update_frozen_statistics)
        logits, opacity = model(batch.images)
        loss = loss_of(logits, opacity, batch.targets, training.classes, recipe, progress)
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
            if validation and epoch * _VALIDATIONS % epochs < _VALIDATIONS:
                line += (
                    f", validation accuracy {_accuracy(network, validation, feed.scale(step)):.1%}"
                )
            with bar.external_write_mode():
                log.info("%s: %s", network.architecture, line)
            losses.clear()
        if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
            state.save(step + 1, network, optimiser)
            saved = time.monotonic()


class _AllOutputs(nn.Module):
    """Logits and opacity for images of shape [slices, height, width]."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        features = quick_features(self.network, images)
        opacity = self.network.opacity
        return self.network.classifier(features), opacity(features)[..., 0] if opacity else None


def _accuracy(network: Network, validation: Examples, scale: float) -> float:
    sample = slice(None, None, len(validation) // _VALIDATION_SAMPLE + 1)
    answers = score(network, validation.canvases[sample], scale).probabilities.argmax(1)
    return float(validation.targets.classes[sample][range(len(answers)), answers].float().mean())


def _schedule(progress: float) -> float:
    return min(progress / _WARM_UP_SHARE, 1) * (1 + math.cos(math.pi * progress)) / 2


def _optimiser(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    slow = list(network.opacity.parameters()) if network.opacity else []
    trained = [p for p in network.parameters() if p.requires_grad and p not in set(slow)]
    groups = [
        {
            "params": [p for p in trained if p.ndim > 1],
            "weight_decay": recipe.weight_decay,
            "pace": 1,
        },
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0, "pace": 1},
        {"params": slow, "weight_decay": 0, "pace": _OPACITY_PACE},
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
