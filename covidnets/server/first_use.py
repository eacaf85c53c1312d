"""The version to serve, exported from the shipped weights if there is none yet."""

from covidnets.extras import require
from covidnets.files import sha256_of
from covidnets.repository import Repository, Version
from covidnets.weights import SHIPPED, calibration_name


def version_to_serve(repository: Repository) -> Version:
    if version := _usable(repository):
        return version
    require("export")
    from covidnets.export.publish import export_while_locked

    with repository.locked():
        # Another process may have done it while this one waited for the lock.
        return _usable(repository) or export_while_locked(repository, (), None)


def _usable(repository: Repository) -> Version | None:
    current = repository.current()
    if current is None or not current.manifest.shipped:
        return current
    # An upgrade's new weights are exported once, so that rolling back from them lasts.
    weights = [sha256_of(path) for path in SHIPPED]
    shipped = weights, sha256_of(SHIPPED[0].with_name(calibration_name(weights)))
    exported = (
        (
            [member.weights_sha256 for member in version.model.members],
            version.model.calibration_sha256,
        )
        for version in repository.versions()
    )
    return current if shipped in exported else None
