"""Training an ensemble into a folder: one checkpoint per network, resumably."""

import fcntl
import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from covidnets.errors import DataError, UsageError
from covidnets.files import remove_partial_files, sha256_of
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.architectures import Network, architecture_named
from covidnets.networks.checkpoint import Checkpoint, load_ensemble
from covidnets.protocol import HEALTHY
from covidnets.training import ranks
from covidnets.training.data.data_sets import Sides, divide, is_table, read_data_sets
from covidnets.training.data.examples import Examples, load_examples
from covidnets.training.data.folders import find_folders
from covidnets.training.data.split_file import Entry, write_split
from covidnets.training.data.splitting import make_split
from covidnets.training.evaluation.temperature import fit_temperature
from covidnets.training.loop import SavedState, fit
from covidnets.training.opacity import refit_opacity
from covidnets.training.pretrained import inherit, local_file, parent_weights, transfer
from covidnets.training.recipes import Recipe
from covidnets.training.scoring import score

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    recipe: Recipe
    architectures: Sequence[str]
    canvas: CanvasSize = field(default_factory=CanvasSize)
    # Held out for validation and calibration: one fold, and these whole sources.
    fold: int = 0
    left_out: Sequence[str] = ()
    seed: int = 0
    # A file or folder of ImageNet weights; None takes them from the model hub.
    pretrained: Path | None = None
    # Checkpoints to go on from, in place of ImageNet weights.
    start_from: Sequence[Path] = ()
    # An ensemble whose answers the networks learn, besides the labels.
    teachers: Sequence[Path] = ()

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
def run_folder(
    output: Path, data: Sequence[Path], splits: Sequence[Path], seed: int
) -> Iterator[list[Entry]]:
    """Claim the output folder, and read the data with the splits given, or else made there."""
    unsplit = [] if splits else [find_folders(path) for path in data if not is_table(path)]
    own = [output / (f"split-{n + 1}.csv" if n else "split.csv") for n in range(len(unsplit))]
    output.mkdir(parents=True, exist_ok=True)
    with ranks.process_group(), (output / ".lock").open("w") as lock:
        with ranks.first_rank_only() as first:
            if first:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UsageError(f"another run is writing to {output}") from None
                remove_partial_files(output)
                for folders, path in zip(unsplit, own, strict=True):
                    if not path.exists():
                        write_split(make_split(folders, seed=seed), path)
                        log.info("wrote the split to %s", path)
        yield read_data_sets(data, splits or own)


def train_networks(
    entries: Sequence[Entry], classes: tuple[str, ...], settings: Settings, output: Path
) -> tuple[list[Path], Examples]:
    """Train what is not yet in `output`. Gives the checkpoints and the validation slices."""
    starts, teachers = _starts(settings), load_ensemble(settings.teachers)
    sides = divide(entries, settings.fold, settings.left_out)
    validation = load_examples(sides.validation, classes, settings.canvas, "validation")
    training = load_examples(sides.training, classes, settings.canvas, "training")
    held_out = validation.digests | {
        found.digest for entry in sides.test for found in entry.folder.readable()
    }
    if shared := training.digests & held_out:
        raise DataError(
            f"{len(shared)} validation or test slices are also training slices: "
            "`covidnets split` keeps the folders of one person together"
        )
    for path, earlier in (*starts.values(), *zip(settings.teachers, teachers, strict=True)):
        if shared := earlier.training_slices & held_out:
            raise DataError(
                f"{path} was trained on {len(shared)} of the validation or test slices: "
                "give the --split and --fold that it was trained with"
            )
    log.info(
        "%s: %d training and %d validation slices",
        *(", ".join(classes), len(training), len(validation)),
    )
    if HEALTHY not in classes:
        log.info("no class is named %s, so a study's verdict will be its slices' mean", HEALTHY)
    paths = [output / f"{name}.safetensors" for name in dict.fromkeys(settings.architectures)]
    if teachers and not all(path.exists() for path in paths):
        taught = _taught(training, sides, teachers)
    else:
        taught = training
    for path in paths:
        start = starts.get(path.stem)
        # The teachers' answers do not name a run, since they differ a little between machines.
        facts = _facts(path.stem, training, settings, start)
        if not path.exists():
            _train_one(path, taught, validation, settings, start, facts)
        elif (Checkpoint.load(path).training or {}).get("run") == facts["run"]:
            log.info("%s is already trained", path)
        else:
            raise UsageError(
                f"{path} comes from other data or settings, or from another release: "
                "choose another --output"
            )
    return paths, validation


def _taught(training: Examples, sides: Sides, teachers: Sequence[Checkpoint]) -> Examples:
    """With the teachers' answers, which also fill in the opacity that nobody estimated."""
    if teachers[0].classes != training.classes:
        raise UsageError(f"the teachers know other classes: {', '.join(teachers[0].classes)}")
    theirs, canvas = training, teachers[0].canvas
    if training.canvases.shape[1:] != (canvas.height, canvas.width):
        theirs = load_examples(sides.training, training.classes, canvas, "the teachers'")
    log.info("asking the teachers about %d slices", len(theirs))
    scores = [score(teacher.network, theirs.canvases) for teacher in teachers]
    taught = torch.from_numpy(np.mean([each.probabilities for each in scores], 0)).float()
    opacity = torch.from_numpy(np.stack([each.opacity for each in scores])).nanmean(0)
    known = training.targets.opacity
    return replace(
        training,
        targets=training.targets._replace(
            taught=taught, opacity=opacity.where(known.isnan(), known)
        ),
        digests=training.digests.union(*(teacher.training_slices for teacher in teachers)),
    )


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


def _facts(
    architecture: str, training: Examples, settings: Settings, start: Start | None
) -> dict[str, Any]:
    """What a checkpoint says of its making. `run` changes with all that would change it."""
    local = settings.pretrained and local_file(architecture, settings.pretrained)
    origin = sha256_of(first_weights) if (first_weights := start.path if start else local) else None
    facts: dict[str, Any] = {"recipe": asdict(settings.recipe), "seed": settings.seed}
    if settings.teachers:
        facts["teachers"] = sorted(map(sha256_of, settings.teachers))
    run = hashlib.sha256(repr((architecture, facts, origin, training.classes)).encode())
    for column in (
        training.canvases,
        *training.targets,
        training.people,
        *training.lesions.values(),
    ):
        run.update(np.asarray(column).data)
    if start:
        facts["started_from"] = {"weights_sha256": origin, "training": start.checkpoint.training}
    return facts | {"run": run.hexdigest()}


def _train_one(
    path: Path,
    training: Examples,
    validation: Examples,
    settings: Settings,
    start: Start | None,
    facts: dict[str, Any],
) -> None:
    recipe, seed, state = settings.recipe, settings.seed, path.with_suffix(".resume")
    torch.manual_seed(seed)
    # Clear slices always have an opacity of 0, so only an estimate for another slice counts.
    estimates = training.targets.opacity.isfinite() & ~training.clear
    estimated = recipe.opacity_weight > 0 and bool(estimates.any())
    network = Network(path.stem, len(training.classes), estimated)
    for parameter in network.opacity.parameters() if network.opacity else ():
        torch.nn.init.zeros_(parameter)
    seen = training.digests
    if start:
        inherit(network, training.classes, start.checkpoint)
        # So that no later evaluation counts a slice that either run has seen.
        seen |= start.checkpoint.training_slices
    elif not state.exists():
        transfer(network, parent_weights(path.stem, settings.pretrained))
    fit(network, training, validation, recipe, seed, SavedState(state, facts["run"]))
    with ranks.first_rank_only() as first:
        if first:
            refit_opacity(network, training)
            if recipe.fit_temperature:
                facts["temperature"] = fit_temperature(network, validation)
            Checkpoint(network, training.classes, settings.canvas, seen, facts).save(path)
            state.unlink(missing_ok=True)
            log.info("wrote %s", path)
