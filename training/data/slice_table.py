"""Slice tables: a CSV row per file, saying whose it is and what it shows."""

import math
from collections import defaultdict
from pathlib import Path

from covidnets.errors import DataError
from covidnets.protocol import HEALTHY
from covidnets.training.data.folders import Folder, Mark
from covidnets.training.data.labels import label_name
from covidnets.training.data.split_file import Entry, side_of, with_people_apart
from covidnets.training.data.tables import PERSON_COLUMNS, Row, at_line, key, read_rows, whole

_COLUMNS = PERSON_COLUMNS | {
    name.replace("_", ""): name for name in ("shows_disease", "opacity_percent", "position_mm")
}
_UNKNOWN = ("", "na", "n/a", "nan", "null", "none", "-")
_ANSWERS = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(
    ("no", "n", "false", "0"), False
)


def read_slice_table(path: Path) -> list[Entry]:
    """One entry for each person's files in each folder."""
    groups: dict[tuple[Path, str, str, str, bool, int | None], dict[Path, Mark]] = defaultdict(dict)
    listed = set()
    for line, row in read_rows(path, ("path", "person", "label", "split"), _COLUMNS):
        with at_line(path, line):
            file = _file(path, row["path"])
            if file in listed:
                raise ValueError(f"{row['path']!r} is listed twice")
            if not (row["person"] and row["label"]):
                raise ValueError("every row needs a person and a label")
            listed.add(file)
            source, label = key(row.get("source") or path.stem), label_name(row["label"])
            group = file.parent, source, key(row["person"]), label, *side_of(row)
            groups[group][file] = _mark(row, label, path)
    if not groups:
        raise DataError(f"{path} lists no files")
    entries = [
        Entry(Folder(folder, f"{source}: {person}", label, source, marks), person, test, fold)
        for (folder, source, person, label, test, fold), marks in groups.items()
    ]
    return with_people_apart(entries, path)


def _file(table: Path, name: str) -> Path:
    file = table.parent / name.replace("\\", "/")
    if not (name and file.is_file()):
        raise ValueError(f"there is no file {name!r} beside the table")
    return file


def _mark(row: Row, label: str, table: Path) -> Mark:
    answer = whole(row.get("shows_disease", "").lower())
    if answer not in (*_UNKNOWN, *_ANSWERS):
        raise ValueError(f"shows_disease must be yes, no or empty, not {answer!r}")
    shows, opacity = _ANSWERS.get(answer), _number(row, "opacity_percent", "%")
    if shows and label == HEALTHY:
        raise ValueError("a healthy person's slice cannot show disease")
    if opacity is not None and not 0 <= opacity <= 100:
        raise ValueError(f"opacity_percent must lie between 0 and 100, not {opacity:g}")
    mask = None if row.get("mask", "").lower() in _UNKNOWN else _file(table, row["mask"])
    return Mark(shows, opacity, _number(row, "position_mm", "mm"), mask)


def _number(row: Row, column: str, unit: str) -> float | None:
    if (text := row.get(column, "").lower()) in _UNKNOWN:
        return None
    try:
        if math.isfinite(number := float(text.removesuffix(unit).replace(",", "."))):
            return number
    except ValueError:
        pass
    raise ValueError(f"{column} must be a number, not {text!r}")
