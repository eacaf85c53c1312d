"""A prediction as a table, JSON or CSV."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from covidnets.client.results import Prediction, SliceResult, StudyResult
from covidnets.text import aligned, spreadsheet_text

FORMAT_VERSION = 1
NOTICE = "For research use only. covidnets is not a medical device."


def as_json(prediction: Prediction) -> str:
    study_of = prediction.study_of()
    document = {
        "format_version": FORMAT_VERSION,
        "model": msgspec.to_builtins(prediction.model),
        "slices": [_slice_entry(result, study_of.get(result)) for result in prediction.slices],
        "studies": [_study_entry(study) for study in prediction.studies],
    }
    return json.dumps(document, indent=2) + "\n"


def as_csv(prediction: Prediction) -> str:
    classes, study_of = _classes(prediction), prediction.study_of()
    header = ["path", "status", "label", *classes, "reason", "study", "study_label", "position"]
    rows = []
    for result in prediction.slices:
        study = study_of.get(result)
        rows.append(
            [
                *(result.path, result.status, result.label),
                *map((result.probabilities or {}).get, classes),
                *(result.reason, study and study.id, study and study.label),
                *(result.record.position, result.record.model),
            ]
        )
    return _csv([*header, "model"], rows)


def studies_as_csv(prediction: Prediction) -> str:
    header = ["id", "path", "label", *_classes(prediction), "uncertain_because", "calibrated"]
    header += ["unreadable_files"]
    rows = [
        [
            *(study.id, study.path, study.label, *study.probabilities.values()),
            *("; ".join(study.uncertain_because), study.calibrated, study.unreadable_files),
            study.key_slices[0].record.model,
        ]
        for study in prediction.studies
    ]
    return _csv([*header, "model"], rows)


def as_table(prediction: Prediction) -> str:
    classes = _classes(prediction)

    def row(path: str, label: str, probabilities: dict[str, float] | None, note: str) -> list[str]:
        shares = [f"{probabilities[name]:.1%}" if probabilities else "" for name in classes]
        return [path, label, *shares, note]

    slices = [
        row(result.path, result.label or result.status, result.probabilities, result.reason or "")
        for result in prediction.slices
    ]
    studies = [
        row(study.path, study.label, study.probabilities, _study_note(study))
        for study in prediction.studies
    ]
    numbers = range(2, 2 + len(classes))
    tables = [
        aligned([[title, "label", *classes, ""], *rows], numbers)
        for title, rows in (("slice", slices), ("study", studies))
        if rows
    ]
    return "\n".join(tables)


FORMATS = {"table": as_table, "json": as_json, "csv": as_csv}


def _classes(prediction: Prediction) -> tuple[str, ...]:
    return prediction.model.classes if prediction.model else ()


def _study_note(study: StudyResult) -> str:
    used = sum(result.status == "ok" for result in study.slices)
    notes = [f"{used} of {len(study.slices)} slices used", *study.uncertain_because]
    notes += [f"{study.unreadable_files} unreadable files"] * bool(study.unreadable_files)
    notes += [f"series {study.id}"] * (study.id != study.path)
    return "; ".join(notes if study.calibrated else [*notes, "uncalibrated"])


def _slice_entry(result: SliceResult, study: StudyResult | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"path": result.path}
    if result.status == "ok":
        entry |= {"label": result.label, "probabilities": result.probabilities}
    else:
        entry[result.status] = result.reason
    placing = {"study": study and study.id, "position": result.record.position}
    return entry | {key: value for key, value in placing.items() if value is not None}


def _study_entry(study: StudyResult) -> dict[str, Any]:
    return {
        "id": study.id,
        "path": study.path,
        "label": study.label,
        "probabilities": study.probabilities,
        "uncertain_because": study.uncertain_because,
        "calibrated": study.calibrated,
        "unreadable_files": study.unreadable_files,
        "key_slices": [result.path for result in study.key_slices],
        "slices": [result.path for result in study.slices],
    }


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row)
    return buffer.getvalue()
