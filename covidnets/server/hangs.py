"""Telling a hung process from a busy one.

A step says when it begins each job and how long that may take. Only time spent computing or
blocked counts against it, so neither a long queue nor waiting for a core looks like a hang.
A hang outside any job, in Triton or in a backend's own code, shows as a queue that stands still.
"""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from covidnets.server.scratch import EXECUTED, WAITING, own_scratch, request_counts, shared_integers

# A job's allowance. The largest slice within the limits decodes in a few seconds.
JOB_SECONDS = 15
SECONDS_PER_ROW = 1
_LOOK_EVERY_SECONDS = 5
_LOST = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD, psutil.STATUS_STOPPED)


class Jobs:
    """A step's side: the number of its job, and the seconds allowed, which are 0 between jobs."""

    def __init__(self) -> None:
        self._job = shared_integers(own_scratch(), f"job-{os.getpid()}", 2)

    @contextmanager
    def working_on(self, rows: int) -> Iterator[None]:
        self.begin_next()
        self._job[1] = JOB_SECONDS + SECONDS_PER_ROW * rows
        try:
            yield
        finally:
            self._job[1] = 0

    def begin_next(self) -> None:
        """Start the allowance afresh, for the next of several long pieces."""
        self._job[0] += 1


class Watched:
    """The supervisor's side, for Triton or one of its backends."""

    def __init__(self, process: psutil.Process, scratch: Path) -> None:
        self._process = process
        self._job = shared_integers(scratch, f"job-{process.pid}", 2)
        self._seen = (0, 0)
        self._cpu = self._spent = 0.0
        self.busy = False
        adapter = re.search(r"/(\w+)/\d+/model\.py", command(process))
        self.model = adapter[1] if adapter else None

    def fault(self, interval: float) -> str | None:
        """Call every `interval`. No clock is read, since the whole machine may have slept."""
        if not is_alive(self._process):
            return "died or was suspended"
        try:
            status, cpu = self._process.status(), sum(self._process.cpu_times()[:2])
        except psutil.NoSuchProcess:
            return "died"
        job = _, allowed = self._job[0], self._job[1]
        if job != self._seen or not (allowed or status == psutil.STATUS_TRACING_STOP):
            self._spent = 0
        else:
            self._spent += cpu - self._cpu if status == psutil.STATUS_RUNNING else interval
        self._seen, self._cpu, self.busy = job, cpu, allowed > 0
        return "hung" if self._spent > (allowed or JOB_SECONDS) else None


class Queues:
    """Finds a model for which requests wait while it does nothing, or a Triton that is silent."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._since_look = 0.0
        self._stalled: deque[set[tuple[str, int]]] = deque([set()] * 4, maxlen=4)

    def fault(self, interval: float, processes: Iterable[Watched]) -> str | None:
        self._since_look += interval
        if self._since_look < _LOOK_EVERY_SECONDS:
            return None
        self._since_look = 0
        counts = request_counts(self._scratch)
        busy = {process.model for process in processes if process.busy}
        waiting = {model for kind, model in +counts if kind == WAITING} if counts else {"Triton"}
        self._stalled.append({(model, counts[EXECUTED, model]) for model in waiting - busy})
        return "stopped answering" if set.intersection(*self._stalled) else None


def command(process: psutil.Process) -> str:
    """Names the model and version that a backend runs. A dead one's is empty."""
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def is_alive(process: psutil.Process) -> bool:
    """A suspended backend is as bad as a dead one: once resumed, it answers the wrong requests."""
    try:
        return process.is_running() and process.status() not in _LOST
    except psutil.NoSuchProcess:
        return False
