"""Bounding the work that waits.

Triton's queue limits cannot do it: they stall its batcher, and when one of an ensemble's parallel
steps overflows, Triton hangs the request or crashes.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from covidnets.errors import OverloadedError
from covidnets.server.scratch import WAITING, own_scratch, request_counts, shared_integers

# The slices that each preprocessor may have on their way, a few seconds' work for two cores,
# and the requests that may wait for one model before direct calls to it are refused.
BACKLOG = 128
# Triton's own words for a full queue, so that callers have one case to handle.
_FULL = "Exceeds maximum queue size"
# Cancelled requests never reach the last step, so silence alone must not block for ever.
_SILENCE_NS = 5 * 10**9
_COUNT_EVERY_SECONDS = 0.25


class Admission:
    """For an ensemble. Its first step gives each request a ticket, its last step reports the
    latest ticket that it has seen, and the first refuses work while too much lies between."""

    def __init__(self, limit: int = BACKLOG) -> None:
        self._limit = limit
        self._waiting: deque[tuple[int, int]] = deque()
        self._scratch = own_scratch()
        self._finished = shared_integers(self._scratch, "admission", 1)

    @contextmanager
    def ticket(self, slices: int) -> Iterator[int]:
        """Count the slices as waiting, unless the block fails and they never go on."""
        now = time.monotonic_ns()
        while self._waiting and self._waiting[0][0] <= self._finished[0]:
            self._waiting.popleft()
        full = sum(count for _, count in self._waiting) >= self._limit
        if full and now - self._waiting[-1][0] < _SILENCE_NS:
            raise OverloadedError(_FULL)
        yield now
        if self._scratch:
            self._waiting.append((now, slices))

    def finish(self, ticket: int) -> None:
        """Requests finish nearly in order, so this one stands for all before it."""
        self._finished[0] = min(max(ticket, self._finished[0]), time.monotonic_ns())


class DirectQueue:
    """For calls straight to one model. Only Triton's metrics tell how many are waiting."""

    def __init__(self, model: str) -> None:
        self._model, self._scratch = model, own_scratch()
        self._counted = 0.0
        self._waiting = 0

    def admit(self, in_hand: int) -> None:
        """Refuse a request with too many behind it, of which Triton has handed over `in_hand`."""
        self._waiting -= 1
        if self._scratch and time.monotonic() > self._counted + _COUNT_EVERY_SECONDS:
            self._waiting = in_hand + request_counts(self._scratch)[WAITING, self._model]
            self._counted = time.monotonic()
        if self._waiting >= BACKLOG:
            raise OverloadedError(_FULL)
