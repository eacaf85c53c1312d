"""The results folder."""

import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Self

from covidnets.client.identity import digest
from covidnets.client.results import ExamResult, Prediction, StudyResult
from covidnets.errors import CovidNetsError, UsageError
from covidnets.extras import require
from covidnets.files import PARTIAL_FILES, write_atomically
from covidnets.protocol import ModelInfo
from covidnets.reports.formats import as_csv, as_index, as_json
from covidnets.reports.ledger import Ledger, Stored
from covidnets.scans.sources import Source

_LEDGER = "results.sqlite"
_SUMMARIES: dict[str, Callable[[Ledger], Iterator[str]]] = {
    "exams.csv": partial(as_csv, kind="exams"),
    "index.html": as_index,
    "studies.csv": partial(as_csv, kind="studies"),
    "slices.csv": as_csv,
    "results.json": as_json,
}
_REPORT = re.compile(r"(study-[0-9]+)(\.html)?")
_WITH_DICOM = "+dicom"
# A summary is written again after this many times its own cost, so that time stays linear.
_REST = 100


def _is_result(name: str) -> bool:
    """Whether a results folder keeps a file or folder of that name."""
    return name in _SUMMARIES or name.startswith(_LEDGER) or bool(_REPORT.fullmatch(name))


class ResultsFolder:
    """Takes exams one at a time, and goes on where an earlier run stopped.

    An exam is stored once its reports are on disk. The summaries are made from what is stored,
    and replaced whole. With `dicom`, each series also gets DICOM objects. With `one_model`,
    results of another model than the folder's are refused.
    """

    def __init__(
        self, path: str | os.PathLike[str], dicom: bool = False, one_model: bool = True
    ) -> None:
        if dicom:
            require("dicom-output")
        self.path, self._dicom, self._one_model = Path(path), dicom, one_model
        self._lock = RLock()
        self._due = dict.fromkeys(_SUMMARIES, 0.0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {each.name for each in self.path.iterdir() if _is_result(each.name)}
        except OSError as error:
            raise UsageError(f"cannot write results in {self.path}: {error.strerror}") from error
        if names and _LEDGER not in names:
            raise _taken(self.path)
        if not os.access(self.path, os.W_OK):
            raise UsageError(f"cannot write results in {self.path}")
        with ExitStack() as on_failure:
            self.ledger = Ledger(self.path / _LEDGER)
            on_failure.callback(self.ledger.close)
            if self.ledger.is_empty() and not names.isdisjoint(_SUMMARIES):
                raise _taken(self.path)
            for leftover in self.path.glob(PARTIAL_FILES):
                leftover.unlink()
            on_failure.pop_all()
        # A run that was killed may have left them behind.
        self._behind = set() if self.ledger.is_empty() else set(_SUMMARIES)
        self._untidy = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        # The first failure is the one to tell.
        with suppress(CovidNetsError) if failure else nullcontext():
            self.close()

    def close(self) -> None:
        with self._lock:
            unused = self.ledger.is_empty()
            try:
                self.publish()
            finally:
                self.ledger.close()
            if unused:
                (self.path / _LEDGER).unlink()

    def add(self, exam: ExamResult) -> None:
        """Store an exam in place of any with its id."""
        prediction = Prediction(list(exam.slices), list(exam.studies), exam.model, [exam])
        self.store(exam.id, "", prediction)

    def store(self, key: str, fingerprint: str, prediction: Prediction) -> None:
        """Like `add`, for a batch that `finished` will know by its fingerprint."""
        with self._lock, self._explained():
            self.check_model(prediction.model)
            earlier, self._untidy = self.reports_of(key), True
            reports = {}
            # No number is used twice, so that no old link can lead to another patient's report.
            numbers = itertools.count(self.ledger.studies_ever() + 1)
            for exam in prediction.exams:
                for study, shown in zip(exam.studies, exam.reported, strict=True):
                    assert exam.model is not None
                    page = self.path / f"study-{next(numbers)}.html"
                    self._report(shown, exam.model, page, earlier.get(study.id))
                    reports[study] = page.name
            self.ledger.store(key, fingerprint + _WITH_DICOM * self._dicom, prediction, reports)
            self._behind.update(_SUMMARIES)
            for name, due in self._due.items():
                if time.monotonic() >= due:
                    self._summarise(name)

    def finished(self, key: str, fingerprint: str) -> Stored | None:
        """The batch, if it is stored as it is now and with its reports."""
        stored = self.ledger.find(key)
        enough = fingerprint + _WITH_DICOM * self._dicom, fingerprint + _WITH_DICOM
        if stored is None or stored.fingerprint not in enough:
            return None
        whole = all((self.path / name).exists() for name in stored.reports.values())
        return stored if whole else None

    def reports_of(self, exam_id: str) -> dict[str, Path]:
        """Each study's page, by its id. Its DICOM objects are in the folder of the same name."""
        stored = self.ledger.find(exam_id)
        return {study: self.path / name for study, name in stored.reports.items()} if stored else {}

    def check_model(self, model: ModelInfo | None) -> None:
        held = self.ledger.model
        if self._one_model and held and model and model.id != held.id:
            raise UsageError(
                f"{self.path} holds results of model {held.id}, but the server now runs "
                f"{model.id}: choose another folder, or serve that model again"
            )

    def holds(self, source: Source) -> bool:
        """Whether it is one of the folder's own files."""
        parts = Path(source.path).parts[-2:]
        return any(
            _is_result(name) and Path(source.path).parents[up].resolve() == self.path.resolve()
            for up, name in enumerate(reversed(parts))
        )

    def publish(self) -> None:
        """Bring every summary up to date, and remove the reports that none of them names."""
        with self._lock, self._explained():
            for name in _SUMMARIES:
                if name in self._behind:
                    self._summarise(name)
            if self._untidy:
                self._remove_reports(keep=self.ledger.reports())
                self._untidy = False

    def _report(
        self, study: StudyResult, model: ModelInfo, page: Path, earlier: Path | None
    ) -> None:
        from covidnets.reports.report import as_html

        # A run that was killed may have begun another study's report under this number.
        page.unlink(missing_ok=True)
        shutil.rmtree(page.with_suffix(""), ignore_errors=True)
        write_atomically(page, as_html(study, model))
        if not self._dicom:
            return
        from covidnets.reports.dicom_output import as_dicom

        replaces = None
        if earlier:
            with suppress(FileNotFoundError):
                replaces = (earlier.with_suffix("") / "report.dcm").read_bytes()
        for name, data in as_dicom(study, model, replaces):
            write_atomically(page.with_suffix("") / name, data)

    def _summarise(self, name: str) -> None:
        started = time.monotonic()
        write_atomically(self.path / name, _SUMMARIES[name](self.ledger))
        self._behind.discard(name)
        self._due[name] = started + _REST * (time.monotonic() - started)

    def _remove_reports(self, keep: set[str]) -> None:
        for path in self.path.glob("study-*"):
            if (match := _REPORT.fullmatch(path.name)) and f"{match[1]}.html" not in keep:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CovidNetsError(f"cannot write the results: {error}") from error


def write_output(
    prediction: Prediction, folder: str | os.PathLike[str], dicom: bool = False
) -> None:
    """Write JSON, CSV and a report per study; with `dicom`, also DICOM objects per series.

    A folder that holds results is refused, unless they are those of an attempt that failed.
    """
    key = digest([result.path for result in prediction.slices])
    with ResultsFolder(folder, dicom) as results:
        if not results.ledger.is_empty() and results.ledger.fact("attempt") != key:
            raise _taken(results.path)
        results.ledger.note("attempt", key)
        answers = digest([(each.record, astuple(each.source.header)) for each in prediction.slices])
        if not results.finished(key, answers):
            results.store(key, answers, prediction)
        results.publish()
        results.ledger.note("attempt", None)


def _taken(folder: Path) -> UsageError:
    return UsageError(f"{folder} already holds results: move them, or choose another folder")
