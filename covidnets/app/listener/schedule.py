"""When each spooled exam takes its next step, and when a failed step is tried again."""

import logging
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from covidnets.app.listener.exams import Exams
from covidnets.app.listener.nodes import PacsAwayError
from covidnets.app.listener.receiver import IDLE_SECONDS, Receiver
from covidnets.app.listener.spool import Spool
from covidnets.errors import CovidNetsError
from covidnets.reports.output import ResultsFolder

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# After this pause the slices are classified, so that the quiet period is not spent idle.
_LULL_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
_SLOW_PUBLISHING_SECONDS = 2


@dataclass
class _Retry:
    at: float = 0
    pause: float = 0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.at

    def postpone(self, wasted: float) -> float:
        self.pause = min(2 * self.pause or 1, _LONGEST_PAUSE_SECONDS)
        # A peer that hangs until the timeout must leave time for other work.
        wait = max(self.pause, wasted)
        self.at = time.monotonic() + wait
        return wait


@dataclass
class _Progress:
    """The last arrival that each step has taken in."""

    classified: float | None = None
    concluded: float | None = None
    retry: _Retry = field(default_factory=_Retry)


class Schedule:
    def __init__(
        self, spool: Spool, receiver: Receiver, exams: Exams, results: ResultsFolder, quiet: float
    ) -> None:
        self._spool, self._receiver, self._exams, self._results = spool, receiver, exams, results
        self._quiet = quiet
        self._progress = defaultdict[str, _Progress](_Progress)
        self._pacs, self._publishing = _Retry(), _Retry()

    def run(self) -> NoReturn:
        while True:
            for name in self._spool.exams():
                if (retry := self._progress[name].retry).is_due:
                    with self._attempt(f"exam {name}", retry):
                        self._advance(name)
            self._publish()
            time.sleep(_TICK_SECONDS)

    def _advance(self, name: str) -> None:
        progress, arrival = self._progress[name], self._spool.arrival(name)
        if progress.classified != arrival and time.monotonic() - arrival >= _LULL_SECONDS:
            self._exams.classify(name)
            progress.classified = arrival
        if progress.concluded != arrival and self._is_complete(name):
            self._exams.conclude(name)
            progress.concluded = arrival
        if progress.concluded == arrival and self._pacs.is_due:
            self._exams.deliver(name)
            self._pacs = _Retry()
            self._publish()
            self._spool.remove(name, arrival)
            del self._progress[name]

    def _publish(self) -> None:
        if self._publishing.is_due:
            with self._attempt("the results folder", self._publishing):
                started = time.monotonic()
                self._results.publish()
                # The summaries grow with the folder, and must not crowd out new exams.
                if (took := time.monotonic() - started) > _SLOW_PUBLISHING_SECONDS:
                    self._publishing.at = started + 10 * took

    def _is_complete(self, name: str) -> bool:
        pause = time.monotonic() - self._spool.arrival(name)
        return pause >= self._quiet and (pause >= IDLE_SECONDS or not self._receiver.expects(name))

    @contextmanager
    def _attempt(self, what: str, retry: _Retry) -> Iterator[None]:
        """One exam's trouble must not stop the others."""
        started = time.monotonic()
        try:
            yield
        except Exception as error:
            retry = self._pacs if isinstance(error, PacsAwayError) else retry
            wait = retry.postpone(time.monotonic() - started)
            log.warning("%s: %s; trying again in %.0f s", what, _without_values(error), wait)


def _without_values(error: Exception) -> str:
    """A library's message might quote a patient's details."""
    if isinstance(error, CovidNetsError | OSError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {place.filename}:{place.lineno}"
