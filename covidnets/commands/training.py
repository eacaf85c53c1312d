"""`covidnets split`, `train` and `reproduce`."""

import logging
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from covidnets.commands import Commands, command, evaluation, positive
from covidnets.commands.evaluation import refuse_to_overwrite
from covidnets.errors import DataError, UsageError
from covidnets.extras import require
from covidnets.training.paper.published import ENSEMBLES, NETWORKS, TASKS

if TYPE_CHECKING:
    from covidnets.training.train import Settings

log = logging.getLogger(__name__)


def add_commands(commands: Commands) -> None:
    add = command(commands, split).add_argument
    add("data", type=Path, metavar="DATA", help="a class/patient/slice folder")
    add("--output", type=Path, default=Path("split.csv"), metavar="CSV", help="default: split.csv")
    add("--test-share", type=float, default=0.4, metavar="SHARE", help="of people (default: 0.4)")
    add("--seed", type=int, default=0, help="default: 0")

    add = _with_run(command(commands, train), "default", ENSEMBLES["ensemble_1"]).add_argument
    add("--classes", nargs="+", default=(), metavar="CLASS", help="default: all in the data set")

    evaluation.add_commands(commands)

    add = _with_run(command(commands, reproduce), "paper", NETWORKS).add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")


def _with_run(parser: ArgumentParser, recipe: str, networks: tuple[str, ...]) -> ArgumentParser:
    add = parser.add_argument
    add("data", type=Path, nargs="+", metavar="DATA", help=evaluation.DATA_SETS)
    output = Path("runs", parser.prog.split()[-1])
    add(
        "--output",
        type=Path,
        default=output,
        metavar="DIR",
        help=f"resumes there (default: {output})",
    )
    add(
        "--split",
        type=Path,
        action="append",
        default=[],
        metavar="CSV",
        help="one for each folder of data (default: make them in the output folder)",
    )
    add("--fold", type=int, default=0, help="the validation fold to hold out (default: 0)")
    add(
        "--leave-out",
        nargs="+",
        default=(),
        metavar="SOURCE",
        help="also validate on these whole sources, and do not train on them",
    )
    add(
        "--networks",
        nargs="+",
        choices=NETWORKS,
        default=networks,
        help=f"default: {' '.join(networks)}",
    )
    add("--recipe", choices=["default", "paper"], default=recipe, help=f"default: {recipe}")
    add("--epochs", type=_number, metavar="N", help="whole or not (default: the recipe's)")
    add("--learning-rate", type=_number, metavar="RATE", help="default: the recipe's")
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
    add(
        "--bag-size",
        type=positive,
        metavar="N",
        help="one in N unmarked slices of an ill patient must look ill (default: the recipe's)",
    )
    add(
        "--consistency",
        type=_number_or_zero,
        metavar="WEIGHT",
        help="of the loss between two views of a slice; 0 shows one view (default: the recipe's)",
    )
    add(
        "--teachers",
        type=Path,
        nargs="*",
        metavar="CHECKPOINT",
        help="also learn this ensemble's answers; with none, the shipped pair's",
    )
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


def _number(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+(e-\d+)?", text) or not float(text):
        raise ArgumentTypeError(f"{text!r} is not a number above 0")
    # A run is known by its settings as text, so 12 and 12.0 must read alike.
    return int(number) if (number := float(text)).is_integer() else number


def _number_or_zero(text: str) -> float:
    return 0 if re.fullmatch(r"0*\.?0+", text) else _number(text)


def split(options: Namespace) -> None:
    """divide a data set's people between training, validation folds and test"""
    require("train")
    from covidnets.training.data.folders import find_folders
    from covidnets.training.data.split_file import write_split
    from covidnets.training.data.splitting import make_split

    refuse_to_overwrite(options.output)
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
    from covidnets.training.data.data_sets import of_task
    from covidnets.training.data.labels import classes_of
    from covidnets.training.evaluation.calibrate import calibrate, calibration_path
    from covidnets.training.train import run_folder, train_networks

    with run_folder(options.output, options.data, options.split, options.seed) as entries:
        classes = classes_of((entry.folder.label for entry in entries), options.classes)
        paths, validation = train_networks(
            of_task(entries, classes), classes, settings, options.output
        )
        if ranks.rank() == 0:
            print(*paths, sep="\n", flush=True)
            try:
                if not (fitted := calibration_path(paths)).exists():
                    calibrate(paths, validation).save(fitted)
                print(fitted)
            except DataError as error:
                log.warning("the ensemble stays uncalibrated: %s", error)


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
        bag_size=options.bag_size or recipe.bag_size,
        consistency=recipe.consistency if options.consistency is None else options.consistency,
        batch_size=options.batch_size or max(recipe.batch_size, 2 * world_size()),
    )
    canvas = CanvasSize(*options.canvas)
    starts = () if options.start_from is None else checkpoints_in(options.start_from)
    if starts:
        recipe = recipe.for_fine_tuning()
        canvas = canvas if options.canvas else Checkpoint.load(starts[0]).canvas
    recipe = replace(recipe, learning_rate=options.learning_rate or recipe.learning_rate)
    return Settings(
        recipe,
        options.networks,
        canvas,
        options.fold,
        options.leave_out,
        options.seed,
        options.pretrained,
        starts,
        () if options.teachers is None else checkpoints_in(options.teachers),
    )
