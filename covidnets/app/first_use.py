"""The version to serve: exported if there is none yet, and rebuilt after an upgrade."""

from pathlib import Path

from covidnets.extras import require
from covidnets.files import sha256_of
from covidnets.repository import Repository, Version
from covidnets.weights import SHIPPED, calibration_name


def version_to_serve(repository: Repository) -> Version:
    if _to_export(repository):
        require("export")
        from covidnets.export.publish import export_while_locked

        with repository.locked():
            # Another process may have done it while this one waited for the lock.
            if work := _to_export(repository):
                export_while_locked(repository, *work)
    return Version.at(repository.root / "current")


def _to_export(repository: Repository) -> tuple[list[Path], str | None] | None:
    current = repository.current()
    if current is None:
        return list(SHIPPED), None
    if current.manifest.shipped and not _holds_shipped_weights(repository):
        return list(SHIPPED), current.model.engine
    if current.stale:
        graphs = [current.path / "onnx" / f"{member.name}.onnx" for member in current.model.members]
        return graphs, current.model.engine
    return None


def _holds_shipped_weights(repository: Repository) -> bool:
    """In any version, so that rolling back from an upgrade's new weights lasts."""
    weights = set(map(sha256_of, SHIPPED))
    calibration = sha256_of(SHIPPED[0].with_name(calibration_name(weights)))
    return any(
        {member.weights_sha256 for member in version.model.members} == weights
        and version.model.calibration_sha256 == calibration
        for version in repository.versions()
    )
