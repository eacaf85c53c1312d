"""A data set on disk: class folders that hold patient folders that hold slices."""

import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from covidnets.client.sources import Source, find_sources
from covidnets.errors import DataError, RefusedError, SkippedError
from covidnets.imaging.reading import read_slice
from covidnets.imaging.slices import Slice
from covidnets.protocol import UNCERTAIN

log = logging.getLogger(__name__)

_SPELLINGS = {"covid19": "covid", "others": "other", "normal": "healthy"}


@dataclass(frozen=True)
class Folder:
    """One patient folder. `name` is its path below the data set's root, as split files give it."""

    path: Path
    name: str
    label: str

    def slices(self) -> Iterator[tuple[Source, Slice | None]]:
        """Each slice, decoded as the server decodes it, or None if it is damaged."""
        stray = 0
        for source in find_sources([self.path]):
            try:
                yield source, read_slice(source.read())
            except SkippedError:
                stray += 1
            except RefusedError as refusal:
                log.warning("cannot read %s: %s", source.path, refusal)
                yield source, None
        if stray:
            log.info("%s: left out %d files that are not CT slices", self.name, stray)

    def readable(self) -> Iterator[Slice]:
        return (found for _, found in self.slices() if found)


def class_name(text: str) -> str:
    name = text.strip().lower()
    plain = re.sub(r"[-_ ]", "", name)
    return _SPELLINGS.get(plain, name)


def digest(found: Slice) -> bytes:
    """The same for a slice's pixels, however the file is named or encoded."""
    return hashlib.sha256(repr(found.grey.shape).encode() + found.grey.tobytes()).digest()[:16]


def find_folders(root: Path) -> list[Folder]:
    if not root.is_dir():
        advice = "unpack it first" if root.exists() else "it does not exist"
        raise DataError(f"the data set must be a folder, and {root} is not: {advice}")
    # Downloads unpack into a folder or two around the class folders.
    while len(inside := _subfolders(root)) == 1 and any(map(_subfolders, _subfolders(inside[0]))):
        root = inside[0]
    folders = []
    for group in inside:
        patients = _subfolders(group)
        loose = [path for path in group.iterdir() if path.is_file()]
        if any(map(_is_slice, find_sources(loose))):
            raise DataError(
                f"{group} holds slices outside any patient folder. Arrange the data as "
                "class/patient/slice, so that no patient can end up on both sides of a split."
            )
        label = class_name(group.name)
        folders += [Folder(path, f"{group.name}/{path.name}", label) for path in patients]
    if not folders:
        raise DataError(f"{root} has no class/patient/slice folders")
    return sorted(folders, key=lambda folder: folder.name)


def classes_of(folders: Sequence[Folder], wanted: Sequence[str] = ()) -> tuple[str, ...]:
    """In alphabetical order, which is covid, healthy, other for the paper's data."""
    found = {folder.label for folder in folders}
    classes = set(map(class_name, wanted)) or found
    if not classes <= found or len(classes) < 2 or UNCERTAIN in classes:
        raise DataError(
            f"need two or more of the data set's classes ({', '.join(sorted(found))}), "
            f"none of them named {UNCERTAIN}"
        )
    return tuple(sorted(classes))


def _subfolders(folder: Path) -> list[Path]:
    return [
        path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))
    ]


def _is_slice(source: Source) -> bool:
    try:
        read_slice(source.read())
    except RefusedError:
        return False
    return True
