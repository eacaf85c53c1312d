"""A data set on disk: class folders that hold patient folders that hold slices."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

from covidnets.errors import DataError, RefusedError, SkippedError
from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.prepare import Prepared, prepare
from covidnets.imaging.screen import ScreenLimits, passes
from covidnets.protocol import UNCERTAIN
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import Slice
from covidnets.scans.sources import Source, find_sources
from covidnets.verdict.rule import HEALTHY

log = logging.getLogger(__name__)

_SPELLINGS = {"covid19": "covid", "others": "other"} | dict.fromkeys(
    ("normal", "control", "controls", "negative", "nofinding", "nofindings"), HEALTHY
)
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}
_CANVAS = CanvasSize()


@dataclass(frozen=True)
class Decoded:
    """A slice as the server decodes it."""

    slice: Slice
    size: CanvasSize
    # Its DICOM series, or else the volume that it was cut from.
    scan: str | None

    @classmethod
    def read(cls, source: Source, size: CanvasSize) -> "Decoded":
        found = read_slice(source.read())
        return cls(found, size, found.series or source.volume)

    @cached_property
    def prepared(self) -> Prepared:
        return prepare(self.slice, self.size)

    @property
    def digest(self) -> bytes:
        """The same for a slice's pixels, however the file is named or encoded."""
        grey = self.slice.grey
        return hashlib.sha256(repr(grey.shape).encode() + grey.tobytes()).digest()[:16]


@dataclass(frozen=True)
class Folder:
    """One patient folder. `name` is its path below the data set's root, as split files give it."""

    path: Path
    name: str
    label: str

    def readable(self, size: CanvasSize = _CANVAS) -> Iterator[Decoded]:
        return (found for _, found in _slices(find_sources([self.path]), size) if found)


def read_folders(folders: Sequence[Folder]) -> Iterator[tuple[Folder, Source, Decoded | None]]:
    """All in one walk, so that reading the sources again keeps few files open."""
    by_path = {folder.path: folder for folder in folders}

    def folder_of(source: Source) -> Folder:
        path = Path(source.path)
        return next(by_path[each] for each in (path, *path.parents) if each in by_path)

    for folder, sources in groupby(find_sources(list(by_path)), folder_of):
        yield from ((folder, source, found) for source, found in _slices(sources, _CANVAS))


def _slices(sources: Iterable[Source], size: CanvasSize) -> Iterator[tuple[Source, Decoded | None]]:
    """Each of a patient's slices that should get a label, with None for an unusable one.

    A picture was chosen by somebody, but a scanner's series runs from neck to belly. What the
    screen refuses there counts only between slices that it passes, or if it passes none at all.
    """
    passed: dict[str | None, list[float]] = defaultdict(list)
    refused = []
    empty = True
    for source in sources:
        try:
            found = Decoded.read(source, size)
        except SkippedError:
            continue
        except RefusedError as refusal:
            log.warning("cannot read %s: %s", source.path, refusal)
            yield source, None
            continue
        if (position := found.slice.position) is not None:
            if not passes(found.prepared.measures, ScreenLimits()):
                refused.append((source, found.scan, position))
                continue
            passed[found.scan].append(position)
        empty = False
        yield source, found
    for source, scan, position in refused:
        if empty:
            yield source, None
        elif scan in passed and min(passed[scan]) < position < max(passed[scan]):
            yield source, Decoded.read(source, size)


def class_name(text: str) -> str:
    name = text.strip().lower()
    plain = re.sub(r"[-_ ]", "", name)
    return _SPELLINGS.get(plain, name)


def find_folders(root: Path) -> list[Folder]:
    if not root.is_dir():
        advice = "unpack it first" if root.exists() else "it does not exist"
        raise DataError(f"the data set must be a folder, and {root} is not: {advice}")
    # Downloads unpack into a folder or two around the class folders.
    while len(inside := _subfolders(root)) == 1 and any(map(_subfolders, _subfolders(inside[0]))):
        root = inside[0]
    folders = []
    for group in inside:
        if group.name.lower() in _SPLIT_NAMES:
            raise DataError(
                f"{group} looks like a side of a split, not a class. Put all patients in "
                "class/patient/slice folders, and list the sides in a split file."
            )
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
