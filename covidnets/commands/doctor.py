"""`covidnets doctor`: what this machine can run, and what to do about the rest."""

import shutil
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from covidnets.commands import Commands, add_repository, command
from covidnets.engine_kinds import ENGINES
from covidnets.errors import CovidNetsError
from covidnets.extras import require, require_server
from covidnets.text import aligned

# A full batch of uncompressed DICOM slices passes through it, with room for an update.
_SHARED_MEMORY_MB = 256


def add_commands(commands: Commands) -> None:
    add_repository(command(commands, doctor))


def doctor(options: Namespace) -> int:
    """report what this machine can run; exits with 1 if it cannot serve"""
    needed: dict[str, Callable[[], str]] = {
        "Triton": _triton,
        "shared memory": _shared_memory,
        "model": partial(_model, options.repository),
        "fused-cpu engine": _cpu_engine,
    }
    optional: dict[str, Callable[[], str]] = {
        **{f"{name} engine": partial(_gpu_engine, name) for name in ENGINES if ENGINES[name].gpu},
        "training": partial(_extra, "train"),
        "DICOM reports": partial(_extra, "dicom-output"),
        "DICOM listener": partial(_extra, "listen"),
    }
    rows = {"client": ["yes", "`covidnets predict --url` works with any covidnets server"]}
    for name, check in (needed | optional).items():
        try:
            rows[name] = ["yes", check()]
        except CovidNetsError as error:
            rows[name] = ["no", str(error)]
        except ImportError as error:
            rows[name] = ["no", f"{error}: install covidnets again"]
    print(aligned([[name, *row] for name, row in rows.items()]), end="")
    return int(any(rows[name][0] == "no" for name in needed))


def _triton() -> str:
    require_server()
    from covidnets.server.binary import find_triton

    triton = find_triton()
    where = "the bundled server" if triton.bundled else str(triton.executable)
    limit = (
        ""
        if triton.safe_on_a_network
        else ", loopback only; a network needs the container in deploy/"
    )
    return where + limit


def _shared_memory() -> str:
    free = shutil.disk_usage("/dev/shm").free >> 20 if Path("/dev/shm").is_dir() else 0
    if free < _SHARED_MEMORY_MB:
        raise CovidNetsError(
            f"/dev/shm has {free} MB free and needs {_SHARED_MEMORY_MB}; "
            "in Docker, use --shm-size=1g"
        )
    return f"{free} MB free"


def _model(root: Path | None) -> str:
    require("export")
    from covidnets.engines import load_member
    from covidnets.repository import Repository

    repository = Repository(root)
    version = repository.current()
    if version is None:
        return f"the shipped weights will be exported to {repository.root} on first use"
    if version.stale:
        return f"{version.summary} is from another release, and will be rebuilt on first use"
    version.verify()
    for member in version.model.members:
        load_member(version, member.name)
    return f"{version.summary} of {repository.numbers()} in {repository.root}"


def _cpu_engine() -> str:
    require("server")
    from covidnets.engines.fused_cpu import variants
    from covidnets.server.cores import available_cores

    return f"{variants()[0]} kernels on {available_cores()} cores"


def _gpu_engine(name: str) -> str:
    require("export")
    from covidnets.engines import unavailable

    if reason := unavailable(name):
        raise CovidNetsError(reason)
    return "available"


def _extra(name: str) -> str:
    require(name)
    return "installed"
