"""Exported model versions: each a whole, unchanging Triton repository, and one of them current.

<root>/versions/3/release.json
<root>/versions/3/covidnets/config.pbtxt
<root>/versions/3/covid_resnet/3/model.engine
<root>/current -> versions/3
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, flock
from pathlib import Path
from typing import IO

import msgspec

import covidnets.model_repository
from covidnets.errors import EngineError, UsageError
from covidnets.files import sha256_of
from covidnets.protocol import ModelInfo
from covidnets.software import software_digest

TEMPLATES = Path(covidnets.model_repository.__file__).parent
MANIFEST = "release.json"
CALIBRATION = "ensemble.calibration"
REBUILD = "Run `covidnets export` (with the same checkpoints, if they were your own) to rebuild it."
FORMAT_VERSION = 2
_KEPT_VERSIONS = 5
# How the SHA-256 of each calibration that was shipped with manifests of format 1 begins.
_FORMAT_1_CALIBRATIONS = ("437ab85863bc618c", "0e14d64f4145575b")


class Manifest(msgspec.Struct, frozen=True):
    model: ModelInfo
    software: str
    # Each network's worst differences from PyTorch at the gate.
    parity: dict[str, dict[str, float]]
    sha256: dict[str, str]
    # Nobody chose these weights: first use did, and moves on to newer shipped ones.
    follows_shipped: bool = msgspec.field(name="shipped")
    # Otherwise it was the best that worked, and first use may find a better one.
    engine_named: bool = True
    format_version: int = 1

    @classmethod
    def decode(cls, text: bytes) -> "Manifest":
        manifest = msgspec.json.decode(text, type=cls)
        # Format 1 marks every export of the shipped networks, also with a site's own calibration.
        calibration = manifest.model.calibration_sha256 or ""
        if manifest.format_version == 1 and not calibration.startswith(_FORMAT_1_CALIBRATIONS):
            return msgspec.structs.replace(manifest, follows_shipped=False)
        return manifest


@dataclass(frozen=True)
class Version:
    path: Path
    manifest: Manifest

    @classmethod
    def at(cls, path: Path) -> "Version":
        path = path.resolve()
        try:
            return cls(path, Manifest.decode((path / MANIFEST).read_bytes()))
        except (OSError, msgspec.DecodeError) as error:
            raise EngineError(f"{path} is not a whole model version. {REBUILD}") from error

    @property
    def model(self) -> ModelInfo:
        return self.manifest.model

    @property
    def summary(self) -> str:
        return f"version {self.model.version} ({self.model.id}, {self.model.engine})"

    @property
    def stale(self) -> bool:
        return self.manifest.software != software_digest()

    def verify(self) -> None:
        for name, digest in self.manifest.sha256.items():
            if not (self.path / name).is_file() or sha256_of(self.path / name) != digest:
                raise EngineError(f"{self.path / name} is damaged or missing. {REBUILD}")

    @property
    def calibration_path(self) -> Path | None:
        return self.path / CALIBRATION if self.model.calibration_sha256 else None

    def hold(self) -> IO[bytes]:
        """Keep exports from deleting this version until the returned file is closed."""
        file = (self.path / MANIFEST).open("rb")
        flock(file, LOCK_SH)
        return file


class Repository:
    def __init__(self, root: Path | None = None) -> None:
        self.root = (root or _default_root()).absolute()
        current = self.root / "current"
        if (self.root / MANIFEST).exists():
            raise UsageError(f"{self.root} is one version: give the folder that holds `versions`")
        if current.is_dir() and not current.is_symlink():
            raise UsageError(
                f"{current} should be a link, but was copied as a folder. Delete it, and run "
                "`covidnets rollback N` with the version that you want."
            )

    def numbers(self) -> list[int]:
        return sorted(
            int(path.name) for path in self.root.glob("versions/*") if path.name.isdigit()
        )

    def versions(self) -> Iterator[Version]:
        """Those that can be read, oldest first."""
        for number in self.numbers():
            try:
                yield Version.at(self._path(number))
            except EngineError:
                continue

    def current(self) -> Version | None:
        link = self.root / "current"
        return Version.at(link) if link.is_symlink() else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One writer at a time. The kernel lets go of the lock if the writer is killed."""
        (self.root / "versions").mkdir(parents=True, exist_ok=True)
        with (self.root / "versions" / ".lock").open("w") as file:
            flock(file, LOCK_EX)
            yield

    @contextmanager
    def publishing(self) -> Iterator[tuple[Path, int]]:
        """Give a folder and a number for the next version, and publish it if the block succeeds."""
        draft = self.root / "versions" / ".draft"
        number = max(self.numbers(), default=0) + 1
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft, number
            draft.rename(self._path(number))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        previous = (self.root / "current").resolve()
        self._select(number)
        for old in map(self._path, self.numbers()[:-_KEPT_VERSIONS]):
            if old.resolve() != previous:
                _delete_unless_held(old)

    def roll_back(self, number: int | None = None) -> Version:
        """Make `number`, or else the version before the current one, current."""
        with self.locked():
            kept = self.numbers()
            if number is None:
                current = (self.root / "current").resolve().name
                earlier = [other for other in kept if current.isdigit() and other < int(current)]
                number = max(earlier, default=None)
            if number is None or number not in kept:
                raise UsageError(f"no such version to go back to; {self.root} holds {kept}")
            version = Version.at(self._path(number))
            version.verify()
            if version.stale:
                raise UsageError(
                    f"version {number} was made by another release: "
                    f"run `covidnets export {version.path / 'onnx'}` instead"
                )
            self._select(number)
        return version

    def _path(self, number: int) -> Path:
        return self.root / "versions" / str(number)

    def _select(self, number: int) -> None:
        link = self.root / "versions" / ".current"
        link.unlink(missing_ok=True)
        link.symlink_to(f"versions/{number}")
        link.replace(self.root / "current")


def _delete_unless_held(path: Path) -> None:
    with (path / MANIFEST).open("a") as file:
        try:
            flock(file, LOCK_EX | LOCK_NB)
        except BlockingIOError:
            return
        shutil.rmtree(path)


def _default_root() -> Path:
    if chosen := os.environ.get("COVIDNETS_REPOSITORY"):
        return Path(chosen)
    if (TEMPLATES.parent / "pyproject.toml").exists():
        return TEMPLATES
    from platformdirs import user_cache_path

    return user_cache_path("covidnets") / "model_repository"
