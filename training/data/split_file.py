"""Split files: a CSV row per patient folder, saying whose it is and on which side it lies."""

import csv
import io
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from covidnets.errors import DataError
from covidnets.files import write_atomically
from covidnets.text import spreadsheet_text
from covidnets.training.data.folders import Folder, class_name

log = logging.getLogger(__name__)

FORMAT_VERSION = "1"
_COLUMNS = ("folder", "label", "person", "split", "fold", "format_version")
_MAX_BYTES = 50 << 20


@dataclass(frozen=True)
class Entry:
    folder: Folder
    person: str
    test: bool
    fold: int | None = None
    # The file's other columns, by which `evaluate` reports subgroups.
    extra: dict[str, str] = field(default_factory=dict)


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
        alike[_key(name)].append(folder)

    entries: dict[Folder, Entry] = {}
    for line, row in _rows(path):
        try:
            name = row["folder"]
            matches = [exact[name]] if name in exact else alike[_key(name)]
            if len(matches) != 1:
                raise ValueError(f"{name!r} is not one folder of the data set")
            if matches[0] in entries:
                raise ValueError(f"{name!r} is listed twice")
            entries[matches[0]] = _entry(matches[0], row)
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}") from None
    if not entries:
        raise DataError(f"{path} lists no folders")
    if unlisted := len(folders) - len(entries):
        log.info("%d folders of the data set are not in %s, and are left out", unlisted, path)

    places: dict[str, tuple[bool, int | None]] = {}
    for entry in entries.values():
        if places.setdefault(entry.person, (entry.test, entry.fold)) != (entry.test, entry.fold):
            raise DataError(f"{path} puts the person {entry.person!r} in two splits or folds")
    return sorted(entries.values(), key=lambda entry: entry.folder.name)


def _entry(folder: Folder, row: dict[str, str]) -> Entry:
    side, fold = row["split"].lower(), row.get("fold", "")
    if _whole(row.get("format_version") or FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"split format {row['format_version']} needs a later covidnets")
    if side not in ("train", "test"):
        raise ValueError(f"split must be train or test, not {row['split']!r}")
    if row.get("label") and class_name(row["label"].removeprefix("'")) != folder.label:
        raise ValueError(f"the label is {row['label']!r}, but the folder is in {folder.label!r}")
    if side == "train" and fold and not _whole(fold).isdecimal():
        raise ValueError(f"fold must be a whole number, not {fold!r}")
    return Entry(
        folder,
        person=_key(row.get("person") or folder.name),
        test=side == "test",
        fold=int(_whole(fold)) if side == "train" and fold else None,
        extra={name: value for name, value in row.items() if name and name not in _COLUMNS},
    )


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, which also tells the separator. Title rows may come before it."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise DataError(f"{path} is over {_MAX_BYTES >> 20} MB, too large for a split file")
        text = path.read_text("utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = ([cell.strip() for cell in row] for row in reader)
            names = ([cell.lower().replace(" ", "_") for cell in row] for row in rows)
            if header := next((row for row in names if {"folder", "split"} <= set(row)), None):
                break
        else:
            raise DataError(f"{path} has no header row with the columns folder and split")
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise DataError(f"{path} has two columns named {twice[0]}")
        for row in filter(any, rows):
            if any(row[len(header) :]):
                raise DataError(f"{path}, line {reader.line_num}: more values than columns")
            yield reader.line_num, dict(zip(header, row + [""] * len(header), strict=False))
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (OSError, csv.Error) as error:
        raise DataError(f"cannot read the split file {path}: {error}") from error


def _whole(number: str) -> str:
    """pandas writes a column that has gaps as 1.0, or as 1,0."""
    return number.replace(",", ".").removesuffix(".00").removesuffix(".0")


def _key(name: str) -> str:
    return " ".join(
        unicodedata.normalize("NFC", name).casefold().replace("\\", "/").strip("/").split()
    )
