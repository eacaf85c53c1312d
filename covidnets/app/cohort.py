"""Running a cohort: each exam is stored as it finishes, while the server works on the next."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from tempfile import SpooledTemporaryFile
from threading import Lock
from weakref import finalize

from covidnets.client.api import RemoteClient
from covidnets.client.cohort import Batch, Cohort
from covidnets.client.slices import KEEP_CHANGING, RESENDS, agree
from covidnets.errors import CovidNetsError, RefusedError
from covidnets.reports.ledger import Ledger
from covidnets.reports.output import ResultsFolder
from covidnets.scans.sources import Source

_SCANS_IN_MEMORY = 4 << 20
# How many batches may wait to be stored, and how many of them may need reports.
_WAITING, _WAITING_FOR_REPORTS = 256, 2


class Tally:
    """How far a run has come. It holds nothing that could tell a patient."""

    def __init__(self, show: Callable[["Tally"], object]) -> None:
        self._show = show
        self.slices = self.exams = 0
        # Those that an earlier run had finished.
        self.earlier_exams = 0
        self.statuses = Counter[str]()

    def advance(self) -> None:
        self.slices += 1
        self._show(self)

    def finish(self, statuses: Iterable[str], exams: int) -> None:
        self.statuses.update(statuses)
        self.exams += exams
        self._show(self)


def run_into_ledger(client: RemoteClient, cohort: Cohort, ledger: Ledger, tally: Tally) -> None:
    """If the model is updated meanwhile, all is sent again."""
    model = None
    for _ in range(RESENDS):
        with closing(client.stream(cohort, model, tally.advance)) as finished:
            for batch, part in finished:
                model, before = part.model or model, model
                if not agree(model, before):
                    break
                ledger.store(batch.key, batch.fingerprint, part, {})
                tally.finish((result.status for result in part.slices), len(part.exams))
            else:
                return
        tally.slices, tally.exams, tally.statuses = 0, 0, Counter()
    raise CovidNetsError(KEEP_CHANGING)


def run_into_folder(
    client: RemoteClient, cohort: Cohort, folder: ResultsFolder, tally: Tally
) -> None:
    """Leaves out what the folder has already, and stops if the model is not the folder's."""

    def unfinished() -> Iterator[Batch]:
        for batch in cohort:
            if stored := folder.finished(batch.key, batch.fingerprint):
                tally.earlier_exams += stored.exams
                tally.slices += batch.size
                tally.finish(stored.statuses.elements(), stored.exams)
            elif batch.has_exams:
                yield replace(batch, sources=partial(_kept, batch))
            else:
                yield batch

    if folder.ledger.model:
        folder.check_model(client.served_model())
    waiting: deque[tuple[Future[None], bool]] = deque()
    with (
        ThreadPoolExecutor(1) as writer,
        closing(client.stream(unfinished(), folder.ledger.model, tally.advance)) as finished,
    ):
        for batch, part in finished:
            tally.finish((result.status for result in part.slices), len(part.exams))
            if not (batch.fingerprint or part.exams) and folder.ledger.find(batch.key):
                continue  # A lost server must not cost an earlier result.
            stored = writer.submit(folder.store, batch.key, batch.fingerprint, part)
            waiting.append((stored, bool(part.studies)))
            while waiting and (
                waiting[0][0].done()
                or len(waiting) > _WAITING
                or sum(reports for _, reports in waiting) > _WAITING_FOR_REPORTS
            ):
                waiting.popleft()[0].result()
        for stored, _ in waiting:
            stored.result()


def _kept(batch: Batch) -> Sequence[Source]:
    scans = _Scans()
    return [replace(source, read=scans.keep(source.read)) for source in batch.sources()]


class _Scans:
    """An exam's slices as they were sent, in a nameless file.

    A report then shows what was classified even if the input is replaced meanwhile, nothing is
    unpacked twice, and the writer's thread stays away from the files that the sender has open.
    """

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_SCANS_IN_MEMORY)  # noqa: SIM115
        self._lock = Lock()
        finalize(self, self._file.close)

    def keep(self, read: Callable[[], bytes]) -> Callable[[], bytes]:
        kept: tuple[int, int] | None = None
        refusal: tuple[type[RefusedError], str] | None = None

        def read_once() -> bytes:
            nonlocal kept, refusal
            if refusal:
                raise refusal[0](refusal[1])
            if kept:
                with self._lock:
                    self._file.seek(kept[0])
                    return self._file.read(kept[1])
            try:
                data = read()
            except RefusedError as error:
                refusal = type(error), str(error)
                raise
            with self._lock:
                kept = self._file.seek(0, 2), self._file.write(data)
            return data

        return read_once
