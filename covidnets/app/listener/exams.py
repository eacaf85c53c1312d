"""The steps of a spooled exam: classify, conclude, deliver. Each can be done again after a kill."""

import io
import logging
from collections import Counter
from pathlib import Path

from pydicom import dcmread

from covidnets.app.client import Client
from covidnets.app.listener.history import History
from covidnets.app.listener.nodes import Pacs
from covidnets.app.listener.spool import Spool
from covidnets.client.results import ExamResult, SliceResult
from covidnets.errors import CovidNetsError
from covidnets.files import remove_partial_files, write_atomically
from covidnets.reports.dicom_output import as_dicom
from covidnets.reports.output import ResultsFolder
from covidnets.reports.overlay import read_again
from covidnets.scans.sources import Source, find_sources

log = logging.getLogger(__name__)

# With the pauses between them, these outlast a server's restart.
_TRIES_ON_A_FAILING_SERVER = 10


class Exams:
    def __init__(
        self, spool: Spool, client: Client, results: ResultsFolder, title: str, pacs: Pacs | None
    ) -> None:
        self._spool, self._client, self._results = spool, client, results
        self._title, self._pacs = title, pacs
        self._failures = Counter[str]()
        self._histories = spool.root.with_name("histories")
        self._histories.mkdir(0o700, exist_ok=True)
        remove_partial_files(self._histories)

    def classify(self, name: str) -> tuple[History, list[Source]]:
        """Have the served model answer for each spooled slice that it has not seen."""
        history = History.load(self._path(name))
        sources = list(find_sources(self._spool.files(name)))
        history.model = self._client.served_model()
        if unseen := list(filter(history.lacks, sources)):
            prediction = self._client.predict(unseen)
            gives_up = self._failures[name] >= _TRIES_ON_A_FAILING_SERVER
            answered = [each for each in prediction.slices if gives_up or not _server_failed(each)]
            history.note(answered, prediction.model)
            history.save(self._path(name))
        if lacking := sum(map(history.lacks, sources)):
            self._failures[name] += 1
            raise CovidNetsError(f"the server failed or was updated during {lacking} slices")
        del self._failures[name]
        return history, sources

    def conclude(self, name: str) -> None:
        """Bring the results folder up to date, and queue what the PACS has not got."""
        history, sources = self.classify(name)
        if history.pacs != str(self._pacs):
            history.pacs, history.offered, history.changed = str(self._pacs), {}, True
        if not history.changed:
            log.info("exam %s: nothing new, so its result stands", name)
            return
        reports = self._results.reports_of(name).values()
        slices = history.results(self._spool.root / name, sources, reports)
        for exam in self._client.judge(slices, history.model):
            if self._is_fragment(exam, history):
                advice = "the earlier result stands: send the whole exam again to replace it"
                log.warning(
                    "exam %s: these images cannot join the earlier ones, so %s", name, advice
                )
            else:
                self._write(exam, history)
                log.info("exam %s: a result from %d slices is written", name, len(exam.slices))
        history.changed = False
        history.save(self._path(name))

    def deliver(self, name: str) -> None:
        history = History.load(self._path(name))
        if not history.outgoing:
            return
        history.offered |= {exam: files[0] for exam, files in history.outgoing.items()}
        if self._pacs:
            with self._pacs.association(self._title) as store:
                # From here on the PACS may hold the report, so a correction has to name it.
                history.save(self._path(name))
                for files in history.outgoing.values():
                    # The report goes last, so that whoever sees it finds its overlays too.
                    for content in reversed(files):
                        store(content)
            log.info("exam %s: delivered to %s", name, self._pacs)
        history.outgoing = {}
        history.save(self._path(name))

    def _is_fragment(self, exam: ExamResult, history: History) -> bool:
        """Whether it lacks what a stored verdict saw, under another model or through `predict`."""
        stored = self._results.ledger.find(exam.id)
        if not (stored and stored.reports) or (exam.chosen and exam.chosen.complete):
            return False
        return history.spans_models() or len(exam.slices) < stored.statuses.total()

    def _write(self, exam: ExamResult, history: History) -> None:
        self._results.add(exam)
        if not (exam.chosen and exam.model):
            return
        # One verdict an exam: a PACS should not get one for each reconstruction.
        study = exam.reported[exam.studies.index(exam.chosen)]
        offered = history.offered.get(exam.id)
        files = dict(as_dicom(study, exam.model, offered))
        folder = self._results.reports_of(exam.id)[study.id].with_suffix("")
        for name, content in files.items():
            write_atomically(folder / name, content)
        contents = list(files.values())
        # To send it again would make a PACS that forwards changed studies send the exam again.
        if exam.id in history.outgoing or not offered or _uid(offered) != _uid(contents[0]):
            history.outgoing[exam.id] = contents

    def _path(self, name: str) -> Path:
        return self._histories / f"{name}.msgpack"


def _server_failed(result: SliceResult) -> bool:
    """No model answered, though the file is sound."""
    return not result.record.model and read_again(result) is not None


def _uid(content: bytes) -> str:
    return str(dcmread(io.BytesIO(content)).SOPInstanceUID)
