"""`covidnets split`, `train`, `calibrate`, `evaluate` and `reproduce`."""

import re
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from covidnets.commands import Commands, command, positive
from covidnets.errors import DataError, UsageError
from covidnets.extras import require
from covidnets.files import sha256_of, write_atomically
from covidnets.training.paper.published import ENSEMBLES, NETWORKS, TASKS

if TYPE_CHECKING:
    from covidnets.training.train import Settings


def add_commands(commands: Commands) -> None:
    add = _with_data(command(commands, split)).add_argument
    add("--output", type=Path, default=Path("split.csv"), metavar="CSV", help="default: split.csv")
    add("--test-share", type=float, default=0.4, metavar="SHARE", help="of people (default: 0.4)")
    add("--seed", type=int, default=0, help="default: 0")

    add = _with_run(command(commands, train), "default", ENSEMBLES["ensemble_1"]).add_argument
    add("--classes", nargs="+", default=(), metavar="CLASS", help="default: all in the data set")

    add = _with_checkpoints(command(commands, calibrate), "+").add_argument
    add("--split", type=Path, required=True, metavar="CSV", help="the split they were trained with")
    add("--fold", type=int, default=0, help="the fold that was held out (default: 0)")

    add = _with_checkpoints(command(commands, evaluate), "*").add_argument
    add("--split", type=Path, metavar="CSV", help="score its test folders (default: all of DATA)")
    add("--fold", type=int, help="score this validation fold of the split instead")
    add("--perturbed", type=int, default=200, metavar="N", help="slices to perturb (default: 200)")
    add("--url", metavar="HOST:PORT", help="a server of these checkpoints (default: a private one)")
    add("--output", type=Path, metavar="JSON", help="also write the results to this file")

    add = _with_run(command(commands, reproduce), "paper", NETWORKS).add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")


def _with_data(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("data", type=Path, metavar="DATA", help="a class/patient/slice folder")
    return parser


def _with_checkpoints(parser: ArgumentParser, count: str) -> ArgumentParser:
    text = "files, or a folder of them" + " (default: the shipped pair)" * (count == "*")
    _with_data(parser).add_argument(
        "checkpoints", nargs=count, type=Path, metavar="CHECKPOINT", help=text
    )
    return parser


def _with_run(parser: ArgumentParser, recipe: str, networks: tuple[str, ...]) -> ArgumentParser:
    add = _with_data(parser).add_argument
    output = Path("runs", parser.prog.split()[-1])
    add(
        "--output",
        type=Path,
        default=output,
        metavar="DIR",
        help=f"resumes there (default: {output})",
    )
    add("--split", type=Path, metavar="CSV", help="default: make one in the output folder")
    add("--fold", type=int, default=0, help="the validation fold to hold out (default: 0)")
    add(
        "--networks",
        nargs="+",
        choices=NETWORKS,
        default=networks,
        help=f"default: {' '.join(networks)}",
    )
    add("--recipe", choices=["default", "paper"], default=recipe, help=f"default: {recipe}")
    add("--epochs", type=_epochs, metavar="N", help="whole or not (default: the recipe's)")
    add("--batch-size", type=positive, metavar="N", help="default: the recipe's")
    add(
        "--canvas",
        type=positive,
        nargs=2,
        default=(),
        metavar=("HEIGHT", "WIDTH"),
        help="default: 253 349, or that of --start-from",
    )
    add("--seed", type=int, default=0, help="default: 0")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--pretrained",
        type=Path,
        metavar="PATH",
        help="local ImageNet weights (default: the model hub)",
    )
    add(
        "--start-from",
        type=Path,
        nargs="*",
        metavar="CHECKPOINT",
        help="fine-tune these files or this folder; with none, the shipped pair",
    )
    return parser


def _epochs(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise ArgumentTypeError(f"{text!r} is not a number above 0")
    # A run is known by its settings as text, so 12 and 12.0 must read alike.
    return int(number) if (number := float(text)).is_integer() else number


def split(options: Namespace) -> None:
    """divide a data set's people between training, validation folds and test"""
    require("train")
    from covidnets.training.data.folders import find_folders
    from covidnets.training.data.split_file import write_split
    from covidnets.training.data.splitting import make_split

    _refuse_to_overwrite(options.output)
    if not 0 <= options.test_share < 1:
        raise UsageError("--test-share must be at least 0 and below 1")
    entries = make_split(find_folders(options.data), options.test_share, options.seed)
    write_split(entries, options.output)
    tested = sum(entry.test for entry in entries)
    print(f"{options.output}: {len(entries) - tested} training folders and {tested} test folders")


def train(options: Namespace) -> None:
    """train and calibrate an ensemble; run it again to resume"""
    settings = _settings(options)
    from covidnets.training import ranks
    from covidnets.training.data.folders import classes_of
    from covidnets.training.evaluation.calibrate import calibrate
    from covidnets.training.train import run_folder, train_networks

    with run_folder(options.output, options.data, options.split, options.seed) as entries:
        classes = classes_of([entry.folder for entry in entries], options.classes)
        paths, validation = train_networks(entries, classes, settings, options.output)
        if ranks.rank() == 0:
            print(*paths, calibrate(paths, validation), sep="\n")


def calibrate(options: Namespace) -> None:
    """fit an ensemble's thresholds and calibration on validation patients"""
    require("train")
    from covidnets.networks.checkpoint import load_ensemble
    from covidnets.training.data.examples import load_examples
    from covidnets.training.data.folders import find_folders
    from covidnets.training.data.split_file import read_split
    from covidnets.training.evaluation.calibrate import calibrate
    from covidnets.training.train import validation_entries
    from covidnets.weights import checkpoints_in

    paths = checkpoints_in(options.checkpoints)
    first = load_ensemble(paths)[0]
    entries = validation_entries(
        read_split(options.split, find_folders(options.data)), options.fold
    )
    print(calibrate(paths, load_examples(entries, first.classes, first.canvas, "validation")))


def evaluate(options: Namespace) -> None:
    """score an ensemble through the server, and check it for shortcuts"""
    require("train", "export", "server")
    import msgspec

    from covidnets.app import evaluation as evaluate
    from covidnets.client.api import Client
    from covidnets.export.publish import export
    from covidnets.networks.checkpoint import load_ensemble
    from covidnets.repository import Repository
    from covidnets.training.evaluation.tables import evaluation_text
    from covidnets.weights import checkpoints_in

    _refuse_to_overwrite(options.output)
    paths = checkpoints_in(options.checkpoints)
    checkpoints = load_ensemble(paths)
    classes = checkpoints[0].classes
    scored, others = evaluate.choose_slices(options.data, options.split, options.fold, checkpoints)
    with ExitStack() as stack:
        scratch = None if options.url else stack.enter_context(tempfile.TemporaryDirectory())
        if scratch:
            export(Repository(Path(scratch)), paths)
        client = stack.enter_context(Client(options.url, repository=scratch))
        report = evaluate.evaluate(client, scored, others, classes, max(options.perturbed, 0))
    served = {member["weights_sha256"] for member in (report["model"] or {}).get("members", ())}
    if served != set(map(sha256_of, paths)):
        raise DataError(
            "the server runs other weights, whose training slices are unknown: name them"
        )
    print(evaluation_text(report), end="")
    if options.output:
        write_atomically(options.output, msgspec.json.format(msgspec.json.encode(report)))


def reproduce(options: Namespace) -> None:
    """run the paper's whole study; run it again to resume"""
    settings = _settings(options)
    from covidnets.training.paper.reproduce import reproduce
    from covidnets.training.train import run_folder

    with run_folder(options.output, options.data, options.split, options.seed) as entries:
        reproduce(entries, options.tasks, settings, options.output)
    print(options.output / "report.md")


def _settings(options: Namespace) -> "Settings":
    require("train")
    from covidnets.imaging.canvas import CanvasSize
    from covidnets.networks.checkpoint import Checkpoint
    from covidnets.training.ranks import world_size
    from covidnets.training.recipes import RECIPES
    from covidnets.training.train import Settings
    from covidnets.weights import checkpoints_in

    recipe = RECIPES[options.recipe]
    recipe = replace(
        recipe,
        epochs=options.epochs or recipe.epochs,
        batch_size=options.batch_size or max(recipe.batch_size, 2 * world_size()),
    )
    canvas = CanvasSize(*options.canvas)
    starts = () if options.start_from is None else checkpoints_in(options.start_from)
    if starts:
        recipe = recipe.for_fine_tuning()
        canvas = canvas if options.canvas else Checkpoint.load(starts[0]).canvas
    return Settings(
        recipe, options.networks, canvas, options.fold, options.seed, options.pretrained, starts
    )


def _refuse_to_overwrite(path: Path | None) -> None:
    if path and path.exists():
        raise UsageError(f"{path} already exists: move it, or choose another --output")
