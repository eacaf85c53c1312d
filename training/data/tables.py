"""CSV files as people save them: any usual separator, title rows, and loosely spelt headers."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from covidnets.errors import DataError

Row = dict[str, str]
_MAX_BYTES = 50 << 20
PERSON_COLUMNS = dict.fromkeys(
    ("person", "personid", "patientid", "subjectid", "mrn", "patient", "subject"), "person"
)


def read_rows(
    path: Path, required: tuple[str, ...], spellings: Mapping[str, str]
) -> Iterator[tuple[int, Row]]:
    """Line numbers and rows below the first line that names the `required` columns.

    `spellings` maps a header's letters and digits, in lower case, to the column's name. Of
    several headers for one column, the first in `spellings` counts.
    """
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise DataError(f"{path} is over {_MAX_BYTES >> 20} MB, too large for a table")
        text = path.read_text("utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = ([cell.strip() for cell in row] for row in reader)
            names = (_columns(row, spellings) for row in rows)
            if header := next((row for row in names if set(required) <= set(row)), None):
                break
        else:
            raise DataError(f"{path} has no header row with the columns {' and '.join(required)}")
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise DataError(f"{path} has two columns named {twice[0]}")
        for row in filter(any, rows):
            if any(row[len(header) :]):
                raise DataError(f"{path}, line {reader.line_num}: more values than columns")
            yield reader.line_num, dict(zip(header, row + [""] * len(header), strict=False))
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (OSError, csv.Error) as error:
        raise DataError(f"cannot read {path}: {error}") from error


@contextmanager
def at_line(path: Path, line: int) -> Iterator[None]:
    """Says where a ValueError about a row's content belongs."""
    try:
        yield
    except ValueError as error:
        raise DataError(f"{path}, line {line}: {error}") from None


def whole(number: str) -> str:
    """pandas writes a column that has gaps as 1.0, or as 1,0."""
    return number.replace(",", ".").removesuffix(".00").removesuffix(".0")


def key(name: str) -> str:
    """The same for a name however it was typed."""
    return " ".join(
        unicodedata.normalize("NFKC", name).casefold().replace("\\", "/").strip("/").split()
    )


def _columns(headers: list[str], spellings: Mapping[str, str]) -> list[str]:
    names = ["_".join(header.lower().split()) for header in headers]
    plain = [re.sub(r"[\W_]", "", name) for name in names]
    for spelling, column in spellings.items():
        if column not in names and spelling in plain:
            names[plain.index(spelling)] = column
    return names
