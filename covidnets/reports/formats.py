"""Stored results as a table, JSON, CSV or an index page, piece by piece."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from types import SimpleNamespace

import msgspec

from covidnets.reports.ledger import Ledger
from covidnets.reports.rows import Row
from covidnets.text import aligned_lines, printable, spreadsheet_text

FORMAT_VERSION = 1
NOTICE = "For research use only. covidnets is not a medical device."
# `probabilities` stands for a column per class.
_COLUMNS = {
    "slices": "path status label probabilities reason study study_label position model "
    "opacity_percent",
    "studies": "id path label probabilities uncertain_because calibrated unreadable_files model "
    "opacity_percent classified_slices length_mm complete exam report",
    "exams": "patient_id accession_number study_uid study_date path label reason probabilities "
    "opacity_percent series series_description slices classified_slices length_mm report model id",
}


def as_json(ledger: Ledger) -> Iterator[str]:
    def indented(value: object, depth: int) -> str:
        return json.dumps(value, indent=2).replace("\n", "\n" + "  " * depth)

    yield f'{{\n  "format_version": {FORMAT_VERSION},\n'
    yield f'  "model": {indented(msgspec.to_builtins(ledger.model), 1)}'
    for kind in _COLUMNS:
        yield f',\n  "{kind}": ['
        for index, row in enumerate(ledger.rows(kind)):
            entry = _slice_entry(row) if kind == "slices" else row
            yield f"{',' if index else ''}\n    {indented(entry, 2)}"
        yield "\n  ]"
    yield "\n}\n"


def as_csv(ledger: Ledger, kind: str = "slices") -> Iterator[str]:
    before, after = (names.split() for names in _COLUMNS[kind].split("probabilities"))
    classes = _classes(ledger)
    # With `str` to write with, each row is returned as a line.
    line = csv.writer(SimpleNamespace(write=str), lineterminator="\n").writerow
    yield line(map(_cell, (*before, *classes, *after)))
    for row in ledger.rows(kind):
        shares = map((row["probabilities"] or {}).get, classes)
        yield line(map(_cell, (*map(row.get, before), *shares, *map(row.get, after))))


def as_table(ledger: Ledger) -> Iterator[str]:
    classes = _classes(ledger)

    def table(title: str, kind: str, note: Callable[[Row], str]) -> Iterator[str]:
        def cells() -> Iterator[Sequence[str]]:
            yield title, "label", *classes, "opacity" * opacity, ""
            for row in ledger.rows(kind):
                shares = [_percent((row["probabilities"] or {}).get(name)) for name in classes]
                opaque = _percent(row["opacity_percent"], 100)
                yield row["path"], row["label"] or row["status"], *shares, opaque, note(row)

        opacity = any(row["opacity_percent"] is not None for row in ledger.rows(kind))
        if any(ledger.rows(kind)):
            yield "\n" * (kind != "slices")
            yield from aligned_lines(cells, range(2, 3 + len(classes)))

    yield from table("slice", "slices", lambda row: row["reason"] or "")
    yield from table("study", "studies", _study_note)
    yield from table("exam", "exams", _exam_note)


def as_index(ledger: Ledger) -> Iterator[str]:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "" if value is None else printable(str(value)),
    )
    environment.filters.update(percent=_percent)
    page = environment.from_string(files(__package__).joinpath("index.html").read_text("utf-8"))
    return page.generate(
        exams=ledger.rows("exams"), classes=_classes(ledger), model=ledger.model, notice=NOTICE
    )


FORMATS: dict[str, Callable[[Ledger], Iterator[str]]] = {
    "table": as_table,
    "json": as_json,
    "csv": as_csv,
}


def _classes(ledger: Ledger) -> tuple[str, ...]:
    return ledger.model.classes if ledger.model else ()


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = "; ".join(value)
    return spreadsheet_text(value) if isinstance(value, str) else value


def _percent(value: float | None, whole: float = 1) -> str:
    return "" if value is None else f"{value / whole:.1%}"


def _seen(row: Row, slices: int) -> str:
    length = "" if row["length_mm"] is None else f", {row['length_mm']:.0f} mm"
    return f"{row['classified_slices']} of {slices} slices used{length}"


def _study_note(study: Row) -> str:
    notes = [_seen(study, len(study["slices"])), *study["uncertain_because"]]
    notes += [f"{study['unreadable_files']} unreadable files"] * bool(study["unreadable_files"])
    notes += [f"series {study['id']}"] * (study["id"] != study["path"])
    return "; ".join(notes if study["calibrated"] else [*notes, "uncalibrated"])


def _exam_note(exam: Row) -> str:
    notes = [
        exam["patient_id"] and f"patient {exam['patient_id']}",
        exam["series"] and _seen(exam, exam["slices"]),
        exam["reason"],
        f"series {exam['series']}" * (exam["series"] not in (None, exam["path"])),
    ]
    return "; ".join(filter(None, notes))


def _slice_entry(row: Row) -> Row:
    if row["status"] == "ok":
        entry = {key: row[key] for key in ("path", "label", "probabilities", "opacity_percent")}
    else:
        entry = {"path": row["path"], row["status"]: row["reason"]}
    return entry | {key: row[key] for key in ("study", "position") if row[key] is not None}
