"""Split files: a CSV row per patient folder, saying whose it is and on which side it lies."""

import csv
import io
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from covidnets.errors import DataError
from covidnets.files import write_atomically
from covidnets.text import spreadsheet_text
from covidnets.training.data.folders import Folder
from covidnets.training.data.labels import class_name
from covidnets.training.data.tables import PERSON_COLUMNS, Row, at_line, key, read_rows, whole

log = logging.getLogger(__name__)

FORMAT_VERSION = "1"
_COLUMNS = ("folder", "label", "person", "split", "fold", "format_version")


@dataclass(frozen=True)
class Entry:
    folder: Folder
    person: str
    test: bool
    fold: int | None = None
    # The file's other columns, by which `evaluate` reports subgroups.
    extra: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def who(self) -> str:
        """Data sets name their people independently."""
        return f"{self.folder.source}/{self.person}"


def write_split(entries: Sequence[Entry], path: Path) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for entry in entries:
        names = map(spreadsheet_text, (entry.folder.name, entry.folder.label, entry.person))
        writer.writerow([*names, "test" if entry.test else "train", entry.fold, FORMAT_VERSION])
    write_atomically(path, buffer.getvalue())


def read_split(path: Path, folders: Sequence[Folder]) -> list[Entry]:
    exact = {spreadsheet_text(folder.name): folder for folder in folders}
    alike = defaultdict(list)
    for name, folder in exact.items():
        alike[key(name)].append(folder)

    entries: dict[Folder, Entry] = {}
    for line, row in read_rows(path, ("folder", "split"), PERSON_COLUMNS):
        with at_line(path, line):
            name = row["folder"]
            matches = [exact[name]] if name in exact else alike[key(name)]
            if len(matches) != 1:
                raise ValueError(f"{name!r} is not one folder of the data set")
            if (folder := matches[0]) in entries:
                raise ValueError(f"{name!r} is listed twice")
            if row.get("label") and class_name(row["label"].removeprefix("'")) != folder.label:
                raise ValueError(
                    f"the label is {row['label']!r}, but the folder is in {folder.label!r}"
                )
            extra = {name: value for name, value in row.items() if name and name not in _COLUMNS}
            entries[folder] = Entry(
                folder, key(row.get("person") or folder.name), *side_of(row), extra
            )
    if not entries:
        raise DataError(f"{path} lists no folders")
    if unlisted := len(folders) - len(entries):
        log.info("%d folders of the data set are not in %s, and are left out", unlisted, path)
    return with_people_apart(entries.values(), path)


def side_of(row: Row) -> tuple[bool, int | None]:
    """Whether a row is for testing, and else its fold."""
    side, fold = row["split"].lower(), row.get("fold", "")
    if whole(row.get("format_version") or FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"format {row['format_version']} needs a later covidnets")
    if side not in ("train", "test"):
        raise ValueError(f"split must be train or test, not {row['split']!r}")
    if side == "train" and fold and not whole(fold).isdecimal():
        raise ValueError(f"fold must be a whole number, not {fold!r}")
    return side == "test", int(whole(fold)) if side == "train" and fold else None


def with_people_apart(entries: Iterable[Entry], path: Path) -> list[Entry]:
    """The entries in order, unless they put somebody in two places."""
    ordered = sorted(entries, key=lambda entry: entry.folder.name)
    places: dict[str, tuple[bool, int | None]] = {}
    for entry in ordered:
        if places.setdefault(entry.person, (entry.test, entry.fold)) != (entry.test, entry.fold):
            raise DataError(f"{path} puts the person {entry.person!r} in two splits or folds")
    return ordered
