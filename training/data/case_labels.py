"""A site's labels: a CSV row per patient ID or accession number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from covidnets.errors import DataError
from covidnets.training.data.labels import classes_allowed, label_name
from covidnets.training.data.tables import PERSON_COLUMNS, at_line, key, read_rows, whole

_COLUMNS = (
    PERSON_COLUMNS
    | dict.fromkeys(("accessionnumber", "accessionno", "accession"), "accession")
    | dict.fromkeys(("label", "class", "diagnosis", "groundtruth", "truth"), "label")
)
_REWRITTEN = re.compile(r"\d[.,]\d+E\+\d+|\d{1,3}(,\d{3}){2,}", re.IGNORECASE)


@dataclass(frozen=True)
class CaseLabel:
    # One of the two may be empty.
    patient: str
    accession: str
    truth: tuple[str, ...]


class CaseLabels:
    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self._exact: dict[tuple[str, str], CaseLabel] = {}
        for line, row in read_rows(path, ("label",), _COLUMNS):
            with at_line(path, line):
                patient, accession = row.get("person", ""), row.get("accession", "")
                if not (patient or accession):
                    raise ValueError("it needs a patient_id or an accession_number")
                if not row["label"]:
                    continue
                if any(map(_REWRITTEN.fullmatch, (patient, accession))):
                    raise ValueError(
                        "a spreadsheet has rounded or grouped this ID: save it as text"
                    )
                if not (truth := classes_allowed(label_name(row["label"]), classes)):
                    raise ValueError(
                        f"the label must be one of {', '.join(classes)}, or not- and one of them"
                    )
                label = CaseLabel(patient, accession, truth)
                if self._exact.setdefault((key(patient), key(accession)), label).truth != truth:
                    raise ValueError("an earlier line gives this case another label")
        if not self._exact:
            raise DataError(f"{path} holds no labels")
        self.all = list(self._exact.values())
        self._loose = {(_loose(each.patient), _loose(each.accession)): each for each in self.all}

    def find(self, patient: str, accession: str) -> tuple[CaseLabel, bool] | None:
        """An exam's label, and whether its identifiers are spelt just so in the file."""
        for labels, spell in ((self._exact, key), (self._loose, _loose)):
            for ids in ((patient, accession), ("", accession), (patient, "")):
                if label := labels.get((spell(ids[0]), spell(ids[1]))):
                    return label, labels is self._exact
        return None


def _loose(identifier: str) -> str:
    """Spreadsheets take an ID for a number, and drop its leading zeros or add a fraction."""
    digits = whole(identifier)
    return digits.lstrip("0") or "0" if digits.isdecimal() else key(identifier).removeprefix("'")
