"""Any number of sources, cut into batches that can each be finished by themselves.

An exam's files may lie anywhere, so all are listed first. The list is kept in a nameless database
on disk, and a batch's files are listed again when its turn comes, so memory stays flat.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NoReturn

from covidnets.client.identity import absolute, digest, exam_of, is_dicom, number_of, patient_of
from covidnets.errors import BadInputError, CovidNetsError
from covidnets.scans.sources import Source, find_sources

# So many sources stay in memory, which spares a single exam the second listing.
_HELD = 1000
_TABLE = """
    PRAGMA cache_size = -1024;
    CREATE TABLE sources (
        number INTEGER PRIMARY KEY, batch, folder_batch, kind, folder, parent, slice, listing
    )
"""
_PLAN = """
    CREATE TABLE folders AS
        SELECT folder, parent, sum(kind = 'dicom') AS dicom, sum(kind = 'picture') AS pictures,
            sum(kind = 'unreadable') AS unreadable
        FROM sources GROUP BY folder;
    CREATE INDEX by_name ON folders (folder);

    -- A study of one slice may be a file of a series that has new UIDs in every file.
    UPDATE sources SET batch = folder_batch WHERE kind = 'dicom' AND batch IN (
        SELECT batch FROM sources WHERE kind = 'dicom' GROUP BY batch HAVING min(slice) = max(slice)
    );
    -- Pictures form an exam if asked, and so does a folder in which nothing can be read.
    UPDATE sources SET batch = folder_batch, kind = 'folder'
    WHERE kind NOT IN ('dicom', 'volume') AND folder IN (
        SELECT folder FROM folders
        WHERE CASE WHEN pictures THEN {per_folder} ELSE unreadable AND NOT dicom END
    );

    -- A damaged file does not say whose it is. It counts against every series in its folder, and
    -- a folder of nothing else against the exam around it, if there is just one.
    CREATE TABLE lost AS SELECT folder, unreadable FROM folders WHERE dicom AND unreadable
    UNION ALL SELECT around.folder, unreadable FROM folders JOIN (
        SELECT near, folder FROM (
            SELECT parent AS near, folder, batch FROM sources WHERE kind = 'dicom'
            UNION SELECT folder, folder, batch FROM sources WHERE kind = 'dicom'
        ) GROUP BY near HAVING min(batch) = max(batch)
    ) AS around ON near = parent WHERE unreadable AND NOT dicom AND NOT pictures;
    CREATE INDEX by_folder ON lost (folder);

    CREATE TABLE batches AS SELECT batch FROM sources GROUP BY batch ORDER BY min(number);
    CREATE INDEX by_batch ON sources (batch)
"""
_ROWS = """
    SELECT batch, kind, number, listing,
        (SELECT total(unreadable) FROM lost WHERE lost.folder = sources.folder)
    FROM batches CROSS JOIN sources USING (batch) ORDER BY batches.rowid, number
"""


@dataclass(frozen=True, eq=False)
class Batch:
    """Mostly one exam, or one file that belongs to none."""

    # The same in every run.
    key: str
    # Changes with its files. Empty for a batch that was not finished.
    fingerprint: str
    size: int
    sources: Callable[[], Sequence[Source]]
    has_exams: bool
    # Whether its pictures form an exam.
    per_folder: bool
    # By folder, how many unreadable files outside the batch may have been its slices.
    lost: Mapping[str, int]


class Cohort:
    """With `in_memory`, no source is listed twice."""

    def __init__(
        self, sources: Iterable[Source], per_folder: bool, in_memory: bool = False
    ) -> None:
        self.size = 0
        self._held: dict[int, Source] = {}
        # The exams of one archive follow each other, and share a listing.
        self._list = lru_cache(1)(_list_again)
        self._index = sqlite3.connect("", check_same_thread=False)
        try:
            self._index.executescript(_TABLE)
            rows = (self._row(source, in_memory) for source in sources)
            self._index.executemany("INSERT INTO sources VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            self._index.executescript(_PLAN.format(per_folder=int(per_folder)))
        except sqlite3.OperationalError as error:
            raise CovidNetsError(f"cannot list the files: {error}. Is TMPDIR full?") from error

    def close(self) -> None:
        self._index.close()

    def __iter__(self) -> Iterator[Batch]:
        for key, rows in groupby(self._index.execute(_ROWS), itemgetter(0)):
            _, kinds, numbers, listings, lost = zip(*rows, strict=True)
            content = "".join(sorted(listings)) + str(sum(lost))
            yield Batch(
                key,
                hashlib.sha256(content.encode()).hexdigest(),
                len(numbers),
                partial(self._sources, numbers, listings),
                has_exams=kinds[0] in ("dicom", "volume", "folder"),
                per_folder=kinds[0] == "folder",
                lost={
                    json.loads(listing)[1]: int(count)
                    for listing, count in zip(listings, lost, strict=True)
                    if count
                },
            )

    def _row(self, source: Source, in_memory: bool) -> tuple[object, ...]:
        self.size += 1
        if in_memory or self.size <= _HELD or source.origin is None:
            self._held[self.size] = source
        kind, folder = _kind(source), absolute(source.folder)
        loose = kind not in ("dicom", "volume")
        return (
            self.size,
            digest("file", absolute(source.path)) if loose else exam_of(source),
            digest(folder) if loose else digest(folder, patient_of(source.header)),
            kind,
            ascii(folder),
            ascii(absolute(f"{folder}/..")),
            ascii(number_of(source.header)),
            # As JSON, because SQLite refuses names that are not valid Unicode.
            json.dumps([source.path, source.folder, str(source.origin), source.stamp]),
        )

    def _sources(self, numbers: Sequence[int], listings: Sequence[str]) -> list[Source]:
        if all(number in self._held for number in numbers):
            return [self._held[number] for number in numbers]
        rows = dict(zip(numbers, map(json.loads, listings), strict=True))
        origins = (row[2] for number, row in rows.items() if number not in self._held)
        found = self._list(tuple(dict.fromkeys(origins)))
        return [
            self._held.get(number) or found.get((path, stamp)) or Source(path, folder, _changed)
            for number, (path, folder, _, stamp) in rows.items()
        ]


def _kind(source: Source) -> str:
    if is_dicom(source):
        return "dicom"
    if source.volume:
        return "volume"
    if source.refusal is None:
        return "picture"
    return "unreadable" if isinstance(source.refusal, BadInputError) else "stray"


def _list_again(origins: Sequence[str]) -> dict[tuple[str, str], Source]:
    return {(each.path, each.stamp): each for each in find_sources(list(map(Path, origins)))}


def _changed() -> NoReturn:
    raise BadInputError("the file changed during the run")
