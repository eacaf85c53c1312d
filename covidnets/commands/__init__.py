"""The commands' options. Each imports its heavy parts only when it runs, so that help is quick."""

import argparse
from collections.abc import Callable
from pathlib import Path

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]


def command(
    commands: Commands, run: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    """A command named and described by the function that runs it."""
    parser = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_repository(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--repository",
        type=Path,
        metavar="DIR",
        help="where exported models are kept (default: $COVIDNETS_REPOSITORY, else "
        "model_repository/ in a checkout, else your cache folder)",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
