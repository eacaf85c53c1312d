"""Telling users which extra to install, before an import fails halfway through a command."""

import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from covidnets.errors import UsageError


def require(*extras: str) -> None:
    """Raise unless each extra's packages are installed, and name the fewest extras that help."""
    offered = metadata.metadata("covidnets").get_all("Provides-Extra", [])
    lacking = {
        extra: set(_missing(extra)) if extra in offered else {extra}
        for extra in dict.fromkeys(extras)
    }
    needed: list[str] = []
    for extra in sorted(lacking, key=lambda extra: -len(lacking[extra])):
        if lacking[extra].difference(*(lacking[chosen] for chosen in needed)):
            needed.append(extra)
    if needed:
        raise UsageError(f"the {' and '.join(needed)} extra is missing. {_advice(needed, offered)}")


def require_server() -> None:
    """A machine with a Triton of its own does not need the bundled one."""
    if shutil.which("tritonserver"):
        require("server")
    elif sys.version_info[:2] == (3, 12):
        require("triton")
    else:
        raise UsageError(
            "the bundled Triton needs Python 3.12. In a covidnets checkout, run `make serve`, "
            "and then give the URL 127.0.0.1:8001"
        )


def _missing(extra: str) -> Iterator[str]:
    for needed in map(Requirement, metadata.requires("covidnets") or ()):
        if needed.marker and needed.marker.evaluate({"extra": extra}):
            if needed.name == "covidnets":
                yield from (name for inner in needed.extras for name in _missing(inner))
            elif not any(metadata.distributions(name=needed.name)):
                yield needed.name


def _advice(extras: list[str], offered: list[str]) -> str:
    if "export" in offered:
        # A plain install would replace an editable one, whose exported versions lie elsewhere.
        in_place = Path(__file__).parents[1].joinpath("pyproject.toml").exists()
        folder = "-e '." if in_place else "'."
    else:
        folder = "'./client" if set(extras) <= set(offered) else "'."
    return f"In a covidnets checkout, run: pip install {folder}[{','.join(extras)}]'"
