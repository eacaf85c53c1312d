"""`covidnets export` and `covidnets rollback`."""

from argparse import Namespace
from pathlib import Path

from covidnets.commands import Commands, add_repository, command, positive
from covidnets.export import ENGINES
from covidnets.extras import require


def add_commands(commands: Commands) -> None:
    parser = command(commands, export)
    parser.add_argument(
        "checkpoints",
        nargs="*",
        type=Path,
        metavar="CHECKPOINT",
        help="checkpoints of one task, ONNX files of an earlier export, or a folder of either "
        "(default: the shipped pair)",
    )
    parser.add_argument(
        "--engine",
        choices=ENGINES,
        help="default: the first of these that this machine can run",
    )
    add_repository(parser)
    parser = command(commands, rollback)
    parser.add_argument(
        "version", nargs="?", type=positive, help="default: the one before the current"
    )
    add_repository(parser)


def export(options: Namespace) -> None:
    """build, check and publish a model version; a running server switches to it"""
    require("export")
    from covidnets.export import publish
    from covidnets.repository import Repository

    version = publish.export(Repository(options.repository), options.checkpoints, options.engine)
    print(f"{version.summary} is in {version.path}")


def rollback(options: Namespace) -> None:
    """make an earlier model version current; a running server switches to it"""
    require("server")
    from covidnets.repository import Repository

    print(f"{Repository(options.repository).roll_back(options.version).summary} is current")
