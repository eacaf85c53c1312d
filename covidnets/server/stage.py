"""The folder that a running Triton watches: links to the versions that it should have loaded."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from covidnets.files import write_atomically
from covidnets.protocol import CANVAS_MODEL, SLICE_MODEL, STUDY_MODEL
from covidnets.repository import Version
from covidnets.server.cores import share_cores

PUBLIC_MODELS = (STUDY_MODEL, CANVAS_MODEL, SLICE_MODEL)
CONFIG = "config.pbtxt"


def steps_of(version: Version) -> list[str]:
    return ["preprocess", *(member.name for member in version.model.members), "combine"]


def can_share_a_server(old: Version, new: Version) -> bool:
    """Triton has one config for all versions of a model, and a TensorRT plan's holds its shapes."""
    shared = set(steps_of(old)) & set(steps_of(new))
    return old.model.engine == new.model.engine and all(
        (old.path / name / CONFIG).read_text() == (new.path / name / CONFIG).read_text()
        for name in shared
    )


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.models = folder / "models"
        self.models.mkdir()

    def offer(self, name: str, versions: Sequence[Version]) -> None:
        """Have Triton load exactly these versions of one model, under the first one's config."""
        numbers = sorted(version.model.version for version in versions)
        config = (versions[0].path / name / CONFIG).read_text()
        config += f"version_policy {{ specific {{ versions: {numbers} }} }}\n"
        if extra := _instances(name, versions[0]) - 1:
            config += f"instance_group {{ kind: KIND_CPU count: {extra} }}\n"

        # Triton may look at any moment, so a new model appears whole and a config changes at once.
        live = self.models / name
        folder = live if live.exists() else self.folder / name
        folder.mkdir(exist_ok=True)
        for version in versions:
            link = folder / str(version.model.version)
            if not link.is_symlink():
                link.symlink_to(version.path / name / link.name)
        write_atomically(self.folder / CONFIG, config)
        (self.folder / CONFIG).replace(folder / CONFIG)
        folder.rename(live)

    def forget(self, version: Version) -> None:
        """Remove the links to a version that is no longer loaded, before an export deletes it."""
        for link in self.models.glob(f"*/{version.model.version}"):
            link.unlink()

    def withdraw(self, name: str) -> None:
        shutil.rmtree((self.models / name).rename(self.folder / name))


def _instances(name: str, version: Version) -> int:
    shares = share_cores(version.model)
    if name == "preprocess":
        return shares.preprocessors
    return shares.instances if name in (member.name for member in version.model.members) else 1
