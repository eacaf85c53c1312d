"""Keeping the servers busy with slices, and their answers in order and from one model."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from covidnets.client.calls import MISSES, Answer, ask_slices, refused
from covidnets.client.transport import Replica, Transport
from covidnets.errors import CovidNetsError, RefusedError
from covidnets.protocol import ModelInfo
from covidnets.scans.sources import Source

RESENDS = 100
KEEP_CHANGING = "the servers keep answering with different models: finish their update"
# A request costs both sides about 3 ms of CPU, however many slices share it.
_REQUEST_SLICES = 8
_REQUEST_BYTES = 8 << 20
_BYTES_IN_FLIGHT = 64 << 20

Read = tuple[Source, bytes | RefusedError]


class SliceSender:
    """Has up to `concurrency` slices at the servers."""

    def __init__(self, transport: Transport, concurrency: int) -> None:
        self._transport = transport
        self._request_slices = max(1, min(concurrency // 8, _REQUEST_SLICES))
        self._workers = concurrency // self._request_slices
        self.pool = ThreadPoolExecutor(self._workers)

    def answers(
        self, sources: Iterable[Source], prefer: Replica | None = None
    ) -> Generator[Answer, None, None]:
        """Read ahead while requests are out, and yield one answer per source, in order."""
        pending: deque[tuple[Future[list[Answer]], int]] = deque()
        try:
            for request, size in self._requests(sources):
                pending.append((self.pool.submit(self._ask, request, prefer), size))
                # Twice the workers, so that one slow answer does not leave the others idle.
                while pending and (
                    pending[0][0].done()
                    or len(pending) >= 2 * self._workers
                    or sum(size for _, size in pending) > _BYTES_IN_FLIGHT
                ):
                    yield from pending.popleft()[0].result()
            while pending:
                yield from pending.popleft()[0].result()
        finally:
            for future, _ in pending:
                future.cancel()

    def settle(self, answers: list[Answer], model: ModelInfo | None) -> Answer | None:
        """Ask again until one model has read all the slices, and give one of its answers.

        That is `model` while it is still served, and otherwise the one that answered last.
        """
        if (newest := last_served(answers)) is None:
            return None
        wanted, fruitless = model or newest.model, 0
        for _ in range(RESENDS):
            served = last_served([each for each in answers if agree(each.model, wanted)])
            stale = [row for row, each in enumerate(answers) if not agree(each.model, wanted)]
            if not stale:
                return served
            sources = [answers[row].result.source for row in stale]
            again = list(self.answers(sources, served.replica if served else None))
            for row, answer in zip(stale, again, strict=True):
                answers[row] = answer
            found = any(each.model and agree(each.model, wanted) for each in again)
            fruitless = 0 if found else fruitless + len(again)
            if fruitless >= MISSES:
                wanted, fruitless = (last_served(again) or newest).model, 0
        raise CovidNetsError(KEEP_CHANGING)

    def _requests(self, sources: Iterable[Source]) -> Generator[tuple[list[Read], int], None, None]:
        """The first ones are small, so that a short job starts at once and spreads over cores."""
        request: list[Read] = []
        size, wanted = 0, 1
        for source in sources:
            data: bytes | RefusedError
            try:
                data = source.read()
                size += len(data)
            except RefusedError as refusal:
                data = refusal.with_traceback(None)
            request.append((source, data))
            if len(request) == wanted or size >= _REQUEST_BYTES:
                yield request, size
                request, size, wanted = [], 0, min(wanted + 1, self._request_slices)
        if request:
            yield request, size

    def _ask(self, request: list[Read], prefer: Replica | None) -> list[Answer]:
        files = [(source, data) for source, data in request if not isinstance(data, RefusedError)]
        served = iter(ask_slices(self._transport, files, prefer) if files else ())
        return [
            refused(source, data) if isinstance(data, RefusedError) else next(served)
            for source, data in request
        ]


def agree(one: ModelInfo | None, other: ModelInfo | None) -> bool:
    """What the client refused by itself goes with any model."""
    return one is None or other is None or one.id == other.id


def last_served(answers: Sequence[Answer]) -> Answer | None:
    return next((answer for answer in reversed(answers) if answer.model), None)
