"""Training an ensemble into a folder: one checkpoint per network, resumably."""

import fcntl
import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from covidnets.errors import DataError, UsageError
from covidnets.files import remove_partial_files, sha256_of
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.architectures import Network, architecture_named
from covidnets.networks.checkpoint import Checkpoint
from covidnets.training import ranks
from covidnets.training.data.examples import Examples, load_examples
from covidnets.training.data.folders import find_folders
from covidnets.training.data.split_file import Entry, read_split, write_split
from covidnets.training.data.splitting import make_split
from covidnets.training.evaluation.temperature import fit_temperature
from covidnets.training.loop import SavedState, fit
from covidnets.training.pretrained import inherit, local_file, parent_weights, transfer
from covidnets.training.recipes import Recipe
from covidnets.verdict.rule import HEALTHY

log = logging.getLogger(__name__)

# Left out of a run's fingerprint, so that runs stored before these settings existed keep theirs.
_UNUSED = (
    ("warp", 0),
    ("local_contrast", 0),
    ("healthy_weight", 1),
    ("painting", None),
    ("clear_share", 0),
    ("consistency", 0),
    ("fit_temperature", False),
)


@dataclass(frozen=True)
class Settings:
    recipe: Recipe
    architectures: Sequence[str]
    canvas: CanvasSize = field(default_factory=CanvasSize)
    # Held out for validation and calibration.
    fold: int = 0
    seed: int = 0
    # A file or folder of ImageNet weights; None takes them from the model hub.
    pretrained: Path | None = None
    # Checkpoints to go on from, in place of ImageNet weights.
    start_from: Sequence[Path] = ()

    def __post_init__(self) -> None:
        for name in self.architectures:
            architecture_named(name)
        # The networks halve the canvas five times.
        least = math.ceil(32 / min(self.recipe.scales))
        if min(self.canvas.height, self.canvas.width) < least:
            raise UsageError(f"the canvas needs sides of {least} or more")


class Start(NamedTuple):
    path: Path
    checkpoint: Checkpoint


@contextmanager
def run_folder(output: Path, data: Path, split: Path | None, seed: int) -> Iterator[list[Entry]]:
    """Claim the output folder, and give the split asked for, or else one made and kept there."""
    folders, own_split = find_folders(data), output / "split.csv"
    output.mkdir(parents=True, exist_ok=True)
    with ranks.process_group(), (output / ".lock").open("w") as lock:
        with ranks.first_rank_only() as first:
            try:
                if first:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another run is writing to {output}") from None
            if first:
                remove_partial_files(output)
            if first and split is None and not own_split.exists():
                write_split(make_split(folders, seed=seed), own_split)
                log.info("wrote the split to %s", own_split)
        yield read_split(split or own_split, folders)


def validation_entries(entries: Sequence[Entry], fold: int) -> list[Entry]:
    if not (held_out := [entry for entry in entries if entry.fold == fold]):
        raise DataError(f"the split has no training folders in fold {fold} to validate on")
    return held_out


def train_networks(
    entries: Sequence[Entry], classes: tuple[str, ...], settings: Settings, output: Path
) -> tuple[list[Path], Examples]:
    """Train what is not yet in `output`. Gives the checkpoints and the validation slices."""
    starts = _starts(settings)
    held_out = validation_entries(entries, settings.fold)
    validation = load_examples(held_out, classes, settings.canvas, "validation")
    taught = [entry for entry in entries if not entry.test and entry.fold != settings.fold]
    training = load_examples(taught, classes, settings.canvas, "training")
    test = {found.digest for entry in entries if entry.test for found in entry.folder.readable()}
    if shared := training.digests & (validation.digests | test):
        raise DataError(
            f"{len(shared)} validation or test slices are also training slices: "
            "`covidnets split` keeps the folders of one person together"
        )
    for start, earlier in starts.values():
        if shared := earlier.training_slices & (validation.digests | test):
            raise DataError(
                f"{start} was trained on {len(shared)} of the validation or test slices: "
                "give the --split and --fold that it was trained with"
            )
    counts = len(training.labels), len(validation.labels)
    log.info("%s: %d training and %d validation slices", ", ".join(classes), *counts)
    if HEALTHY not in classes:
        log.info("no class is named %s, so a study's verdict will be its slices' mean", HEALTHY)
    paths = [output / f"{name}.safetensors" for name in dict.fromkeys(settings.architectures)]
    for path in paths:
        _train_one(path, training, validation, settings, starts.get(path.stem))
    return paths, validation


def _starts(settings: Settings) -> dict[str, Start]:
    """The checkpoint that each architecture goes on from, if any are given."""
    given = [Start(path, Checkpoint.load(path)) for path in settings.start_from]
    names = [start.checkpoint.network.architecture for start in given]
    for name in settings.architectures if given else ():
        if names.count(name) != 1:
            raise UsageError(
                f"--start-from needs one {name} checkpoint and holds {names.count(name)}: "
                "name other checkpoints, or other --networks"
            )
    return {
        name: start
        for name, start in zip(names, given, strict=True)
        if name in settings.architectures
    }


def _train_one(
    path: Path,
    training: Examples,
    validation: Examples,
    settings: Settings,
    start: Start | None,
) -> None:
    recipe, seed, state = settings.recipe, settings.seed, path.with_suffix(".resume")
    local = settings.pretrained and local_file(path.stem, settings.pretrained)
    origin = sha256_of(first_weights) if (first_weights := start.path if start else local) else None
    run = _fingerprint(path.stem, training, settings, origin)
    if path.exists():
        if (Checkpoint.load(path).training or {}).get("run") != run:
            raise UsageError(
                f"{path} comes from other data or settings, or from another release's recipe: "
                "choose another --output"
            )
        log.info("%s is already trained", path)
        return
    torch.manual_seed(seed)
    network = Network(path.stem, len(training.classes))
    facts = {"run": run, "recipe": asdict(recipe), "seed": seed}
    seen = training.digests
    if start:
        inherit(network, training.classes, start.checkpoint)
        facts["started_from"] = {"weights_sha256": origin, "training": start.checkpoint.training}
        # So that no later evaluation counts a slice that either run has seen.
        seen |= start.checkpoint.training_slices
    elif not state.exists():
        transfer(network, parent_weights(path.stem, settings.pretrained))
    fit(network, training, validation, recipe, seed, SavedState(state, run))
    with ranks.first_rank_only() as first:
        if first:
            if recipe.fit_temperature:
                facts["temperature"] = fit_temperature(network, validation)
            Checkpoint(network, training.classes, settings.canvas, seen, facts).save(path)
            state.unlink(missing_ok=True)
            log.info("wrote %s", path)


def _fingerprint(
    architecture: str, examples: Examples, settings: Settings, origin: str | None
) -> str:
    """Changes with anything that would change the trained weights."""
    recipe = asdict(
        settings.recipe,
        dict_factory=lambda pairs: dict(pair for pair in pairs if pair not in _UNUSED),
    )
    choices = architecture, recipe, settings.seed, origin
    found = hashlib.sha256(repr(choices).encode())
    if settings.recipe.painting:
        found.update(repr(examples.classes).encode())
    for column in (examples.canvases, examples.labels, examples.people):
        found.update(column.numpy().data)
    return found.hexdigest()
