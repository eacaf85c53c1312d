"""`covidnets export` and `covidnets rollback`."""

from argparse import Namespace
from pathlib import Path

from covidnets.commands import Commands, add_repository, command, positive
from covidnets.engine_kinds import ENGINES
from covidnets.errors import UsageError
from covidnets.extras import require
from covidnets.weights import MODELS


def add_commands(commands: Commands) -> None:
    parser = command(commands, export)
    parser.add_argument(
        "checkpoints",
        nargs="*",
        type=Path,
        metavar="CHECKPOINT",
        help="checkpoints of one task, ONNX files of an earlier export, or a folder of either "
        "(default: a shipped model)",
    )
    parser.add_argument(
        "--model",
        choices=MODELS,
        help="the shipped model: the paper's ensemble (default), or one network distilled from it",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="from `covidnets calibrate` (default: the one beside the checkpoints)",
    )
    parser.add_argument(
        "--engine",
        choices=[name for name, kind in ENGINES.items() if kind.automatic],
        help="default: the first of these that works on this machine",
    )
    parser.add_argument(
        "--precision",
        choices=("default", "int8"),
        help="int8 makes the CPU engine faster and less exact",
    )
    add_repository(parser)
    parser = command(commands, rollback)
    parser.add_argument(
        "version", nargs="?", type=positive, help="default: the one before the current"
    )
    add_repository(parser)


def export(options: Namespace) -> None:
    """build, check and publish a model version; a running server switches to it"""
    if options.model and options.checkpoints:
        raise UsageError("give either checkpoints or --model")
    engine = options.engine
    if options.precision == "int8":
        if engine and ENGINES[engine].gpu:
            raise UsageError(f"--precision int8 is for the CPU engine, not for {engine}")
        engine = "fused-cpu-int8"
    require("export")
    from covidnets.export import publish
    from covidnets.repository import Repository

    paths = options.checkpoints or MODELS[options.model or "ensemble"]
    repository = Repository(options.repository)
    version = publish.export(repository, paths, engine, options.calibration)
    print(f"{version.summary} is in {version.path}")


def rollback(options: Namespace) -> None:
    """make an earlier model version current; a running server switches to it"""
    require("export")
    from covidnets.repository import Repository

    print(f"{Repository(options.repository).roll_back(options.version).summary} is current")
