"""Results on disk, stored one batch at a time. A batch is there whole or not at all."""

import itertools
import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import msgspec

from covidnets.client.identity import absolute, digest, is_dicom, patient_of
from covidnets.client.results import Prediction, StudyResult
from covidnets.errors import CovidNetsError, UsageError
from covidnets.protocol import ModelInfo
from covidnets.reports.rows import Row, rows_of

FORMAT_VERSION = 1
_SETTINGS = """
    -- Held until it is closed, which keeps a second writer out and needs no shared memory.
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA foreign_keys = ON;
    PRAGMA cache_size = -1024;
"""
_TABLES = f"""
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS facts (name PRIMARY KEY, value);
    CREATE TABLE IF NOT EXISTS batches (
        key PRIMARY KEY, fingerprint, counts, exams, studies, slices
    );
    CREATE TABLE IF NOT EXISTS studies (
        batch REFERENCES batches ON DELETE CASCADE, id UNIQUE, given_id, report
    );
    CREATE TABLE IF NOT EXISTS files (batch REFERENCES batches ON DELETE CASCADE, path, owner);
    CREATE INDEX IF NOT EXISTS studies_by_batch ON studies (batch);
    CREATE INDEX IF NOT EXISTS files_by_batch ON files (batch);
    CREATE INDEX IF NOT EXISTS files_by_path ON files (path);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class Stored(NamedTuple):
    fingerprint: str
    statuses: Counter[str]
    exams: int
    # File names by study id.
    reports: dict[str, str]


class Ledger:
    """Without a path, it lies in a nameless file. Text is stored as JSON, which takes any name."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        # One thread may look batches up while another stores them.
        self._lock = Lock()
        with self._explained():
            self._database = sqlite3.connect(path or "", timeout=0, check_same_thread=False)
            try:
                self._database.executescript(_SETTINGS)
                if self._value("PRAGMA user_version") > FORMAT_VERSION:
                    raise UsageError(f"{path} is from a later release: upgrade covidnets")
                self._database.executescript(_TABLES)
            except BaseException:
                self.close()
                raise
        self.model = msgspec.convert(self.fact("model"), ModelInfo | None)

    def close(self) -> None:
        self._database.close()

    def is_empty(self) -> bool:
        return self._value("SELECT 1 FROM batches") is None

    def studies_ever(self) -> int:
        """How many were stored, also those since replaced."""
        return self.fact("studies") or 0

    def fact(self, name: str) -> Any:
        return json.loads(self._value("SELECT value FROM facts WHERE name = ?", name) or "null")

    def note(self, name: str, value: object) -> None:
        with self._lock, self._explained(), self._database:
            self._note(name, value)

    def find(self, key: str) -> Stored | None:
        query = self._database.execute
        with self._lock:
            batch = query("SELECT fingerprint, counts FROM batches WHERE key = ?", [key]).fetchone()
            named = query("SELECT given_id, report FROM studies WHERE batch = ?", [key]).fetchall()
        if batch is None:
            return None
        statuses, exams = json.loads(batch[1])
        reports = {json.loads(study): report for study, report in named if report}
        return Stored(batch[0], Counter(statuses), exams, reports)

    def reports(self) -> set[str]:
        return {name for (name,) in self._database.execute("SELECT report FROM studies") if name}

    def rows(self, kind: str) -> Iterator[Row]:
        """Of `slices`, `studies` or `exams`, in the order in which they were stored."""
        for (text,) in self._database.execute(f"SELECT {kind} FROM batches ORDER BY rowid"):
            yield from json.loads(text)

    def store(
        self,
        key: str,
        fingerprint: str,
        prediction: Prediction,
        reports: Mapping[StudyResult, str],
    ) -> None:
        """It replaces the batch of that key, and any that held the same files in another way."""
        query, many = self._database.execute, self._database.executemany
        files = set(_files(prediction))
        with self._lock, self._explained(), self._database:
            query("DELETE FROM batches WHERE key = ?", [key])
            # A path that now holds another patient's scan leaves the earlier patient's result.
            holders = "SELECT batch FROM files WHERE path = ? AND owner IN (?, '')"
            many(f"DELETE FROM batches WHERE key IN ({holders})", files)
            query("INSERT INTO batches (key, fingerprint) VALUES (?, ?)", [key, fingerprint])
            many("INSERT INTO files VALUES (?, ?, ?)", ((key, *file) for file in files))
            ids = {}
            for study in prediction.studies:
                ids[study] = self._unused_id(study.id)
                names = json.dumps(ids[study]), json.dumps(study.id), reports.get(study)
                query("INSERT INTO studies VALUES (?, ?, ?, ?)", [key, *names])
            rows = rows_of(prediction, ids, reports)
            counts = Counter(each.status for each in prediction.slices), len(prediction.exams)
            update = (
                "UPDATE batches SET (counts, slices, studies, exams) = (?, ?, ?, ?) WHERE key = ?"
            )
            query(update, [*map(json.dumps, (counts, *rows.values())), key])
            if ids:
                self._note("studies", self.studies_ever() + len(ids))
            if prediction.model and prediction.model != self.model:
                self._note("model", msgspec.to_builtins(prediction.model))
        self.model = prediction.model or self.model

    def _unused_id(self, wanted: str) -> str:
        """An earlier run may have given it to another patient's series."""
        numbered = (f"{wanted} ({number})" for number in itertools.count(2))
        return next(
            name
            for name in itertools.chain([wanted], numbered)
            if not self._value("SELECT 1 FROM studies WHERE id = ?", json.dumps(name))
        )

    def _note(self, name: str, value: object) -> None:
        self._database.execute("REPLACE INTO facts VALUES (?, ?)", [name, json.dumps(value)])

    def _value(self, query: str, *values: object) -> Any:
        return (self._database.execute(query, values).fetchone() or [None])[0]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if self._path and error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise UsageError(f"another run is writing in {self._path.parent}") from error
            where = self._path or "TMPDIR"
            raise CovidNetsError(f"cannot write the results in {where}: {error}") from error


def _files(prediction: Prediction) -> Iterator[tuple[str, str]]:
    for source in (result.source for result in prediction.slices if result.source.origin):
        header = source.header
        owner = digest(patient_of(header), header.study_uid) if is_dicom(source) else ""
        yield digest(absolute(source.volume or source.path)), owner
