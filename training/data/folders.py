"""A data set on disk: class folders that hold patient folders that hold slices."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from covidnets.errors import DataError, RefusedError, SkippedError
from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.prepare import Prepared, prepare
from covidnets.imaging.screen import ScreenLimits, passes
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import Slice
from covidnets.scans.sources import Source, find_sources
from covidnets.training.data.labels import class_name

log = logging.getLogger(__name__)

_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}
_CANVAS = CanvasSize()


@dataclass(frozen=True)
class Mark:
    """What a slice table says about one file."""

    shows_disease: bool | None = None
    opacity_percent: float | None = None
    position: float | None = None
    mask: Path | None = None


@dataclass(frozen=True)
class Folder:
    """One patient's slices. `name` is the path below the data set's root."""

    path: Path
    name: str
    # A class, or `not-` and a class.
    label: str
    source: str = ""
    # If there are any, only these files belong to it.
    marks: Mapping[Path, Mark] = field(default_factory=dict, compare=False)

    def sources(self) -> Iterator[Source]:
        return find_sources(list(self.marks) or [self.path])

    def mark_of(self, source: Source) -> Mark:
        return self.marks.get(Path(source.volume or source.path), Mark())

    def slices(self, size: CanvasSize = _CANVAS) -> Iterator["Labelled"]:
        """Each slice that should get a label.

        A picture was chosen by somebody, but a scanner's series runs from neck to belly. What the
        screen refuses there counts only if it is marked as ill, lies between slices that pass, or
        none passes at all.
        """
        passed: dict[str | None, list[float]] = defaultdict(list)
        refused = []
        empty = True
        for source in self.sources():
            mark = self.mark_of(source)
            try:
                found = Decoded.read(source, size, mark)
            except SkippedError:
                continue
            except RefusedError as refusal:
                log.warning("cannot read %s: %s", source.path, refusal)
                yield Labelled(source, mark, None)
                continue
            if (position := found.slice.position) is not None:
                if not (mark.shows_disease or passes(found.prepared.measures, ScreenLimits())):
                    refused.append((source, mark, found.scan, position))
                    continue
                passed[found.scan].append(position)
            empty = False
            yield Labelled(source, mark, found)
        for source, mark, scan, position in refused:
            if empty:
                yield Labelled(source, mark, None)
            elif scan in passed and min(passed[scan]) < position < max(passed[scan]):
                yield Labelled(source, mark, Decoded.read(source, size, mark))

    def readable(self) -> Iterator["Decoded"]:
        return (each.decoded for each in self.slices() if each.decoded)


@dataclass(frozen=True)
class Decoded:
    """A slice as the server decodes it."""

    slice: Slice
    size: CanvasSize
    # Its DICOM series, or else the volume that it was cut from.
    scan: str | None

    @classmethod
    def read(cls, source: Source, size: CanvasSize, mark: Mark) -> "Decoded":
        found = read_slice(source.read())
        if found.position is None:
            found = replace(found, position=mark.position)
        return cls(found, size, source.header.series_uid or source.volume)

    @cached_property
    def prepared(self) -> Prepared:
        return prepare(self.slice, self.size)

    @property
    def digest(self) -> bytes:
        """The same for a slice's pixels, however the file is named or encoded."""
        grey = self.slice.grey
        return hashlib.sha256(repr(grey.shape).encode() + grey.tobytes()).digest()[:16]


class Labelled(NamedTuple):
    source: Source
    mark: Mark
    # None for a slice that cannot be used.
    decoded: Decoded | None


def find_folders(root: Path) -> list[Folder]:
    if not root.is_dir():
        advice = "unpack it first" if root.exists() else "it does not exist"
        raise DataError(f"the data set must be a folder, and {root} is not: {advice}")
    source = root.resolve().name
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
        folders += [Folder(path, f"{group.name}/{path.name}", label, source) for path in patients]
    if not folders:
        raise DataError(f"{root} has no class/patient/slice folders")
    return sorted(folders, key=lambda folder: folder.name)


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
