"""Bounding the slices that wait for the networks.

A queue limit on the networks cannot do it: when one of an ensemble's parallel steps overflows,
Triton hangs the request or crashes. So the first step gives each request a ticket, the last step
reports the latest ticket that it has seen, and the first refuses work while too much lies between.
"""

import mmap
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from covidnets.errors import OverloadedError

# Names the file through which the two steps' processes talk. Without it, all is admitted.
FILE_VARIABLE = "COVIDNETS_ADMISSION_FILE"
# The slices that each preprocessor may have on their way: a few seconds' work for two cores.
BACKLOG = 128
# Cancelled requests never reach the last step, so silence alone must not block for ever.
_SILENCE_NS = 5 * 10**9


def create_file(path: Path) -> dict[str, str]:
    path.write_bytes(bytes(8))
    return {FILE_VARIABLE: str(path)}


class Admission:
    def __init__(self, limit: int = BACKLOG) -> None:
        self._limit = limit
        self._waiting: deque[tuple[int, int]] = deque()
        self._finished: memoryview | None = None
        if path := os.environ.get(FILE_VARIABLE):
            with Path(path).open("r+b") as file:
                self._finished = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    @contextmanager
    def ticket(self, slices: int) -> Iterator[int]:
        """Count the slices as waiting, unless the block fails and they never go on."""
        now = time.monotonic_ns()
        while self._waiting and (
            self._finished is None or self._waiting[0][0] <= self._finished[0]
        ):
            self._waiting.popleft()
        full = sum(count for _, count in self._waiting) >= self._limit
        if full and now - self._waiting[-1][0] < _SILENCE_NS:
            # Triton's own words for a full queue, so that callers have one case to handle.
            raise OverloadedError("Exceeds maximum queue size")
        yield now
        self._waiting.append((now, slices))

    def finish(self, ticket: int) -> None:
        """Requests finish nearly in order, so this one stands for all before it."""
        if self._finished is not None:
            self._finished[0] = min(max(ticket, self._finished[0]), time.monotonic_ns())
