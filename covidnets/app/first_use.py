"""The version to serve: exported if there is none yet, and rebuilt after an upgrade.

The weights and calibration of a version that a user exported, or went back to, never change here.
"""

import logging
import os
from itertools import takewhile
from pathlib import Path

from covidnets.engine_kinds import ENGINES
from covidnets.engines import unavailable
from covidnets.files import sha256_of
from covidnets.repository import Repository, Version
from covidnets.weights import FOLDER, SHIPPED, calibration_name

log = logging.getLogger(__name__)


def version_to_serve(repository: Repository) -> Version:
    current = repository.current()
    if current and not (_outdated(repository, current) or _second_best(repository, current)):
        return current
    with repository.locked():
        if repository.current() == current:
            return _export(repository, current)
    # Another process published one while this one waited for the lock.
    return version_to_serve(repository)


def _export(repository: Repository, current: Version | None) -> Version:
    from covidnets.export.engines import with_best_engine
    from covidnets.export.publish import publish

    follows = current is None or _follows_shipped(repository, current)
    paths = _graphs(current) if current and not follows else SHIPPED
    named = current.model.engine if current and current.manifest.engine_named else None

    def attempt(engine: str) -> Version:
        if current and engine == current.model.engine and not _outdated(repository, current):
            again = f"covidnets export {current.path / 'onnx'} --engine {engine}"
            log.warning("Staying on %s. `%s` ends these attempts.", current.summary, again)
            return current
        return publish(repository, paths, engine, engine_named=bool(named), follows_shipped=follows)

    return with_best_engine(named, attempt)


def _graphs(version: Version) -> tuple[Path, ...]:
    return tuple(version.path / "onnx" / f"{member.name}.onnx" for member in version.model.members)


def _outdated(repository: Repository, version: Version) -> bool:
    return version.stale or (_follows_shipped(repository, version) and not _is_shipped(version))


def _second_best(repository: Repository, version: Version) -> bool:
    """Whether an engine that failed at the export, or could not run then, is worth a try."""
    if version.manifest.engine_named or _rolled_back_to(repository, version):
        return False
    better = takewhile(version.model.engine.__ne__, ENGINES)
    return not all(map(unavailable, better)) and os.access(repository.root, os.W_OK)


def _follows_shipped(repository: Repository, version: Version) -> bool:
    return version.manifest.follows_shipped and not _rolled_back_to(repository, version)


def _rolled_back_to(repository: Repository, version: Version) -> bool:
    return version.model.version < max(repository.numbers(), default=0)


def _is_shipped(version: Version) -> bool:
    weights = set(map(sha256_of, SHIPPED))
    calibration = FOLDER / calibration_name(weights)
    return weights == {member.weights_sha256 for member in version.model.members} and (
        version.model.calibration_sha256 == sha256_of(calibration)
    )
