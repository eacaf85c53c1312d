"""Reaching files inside other files, again and again, with little held open."""

import gzip
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar, cast

from covidnets.errors import BadInputError, RefusedError
from covidnets.scans import limits
from covidnets.scans.guard import guarded

T = TypeVar("T")

_SPOOL_IN_MEMORY = 16 * limits.MIB


@dataclass(frozen=True, slots=True, eq=False)
class File:
    """A file on disk, in memory or in an archive."""

    path: str
    folder: str
    size: int  # as stored
    open: Callable[["Shelf"], AbstractContextManager[IO[bytes]]]
    depth: int = 0  # how many archives lie around it
    packed: bool = False  # whether seeking back means unpacking it from the start


class Shelf:
    """Keeps the latest container at each depth open, so reading in order opens each one once."""

    def __init__(self) -> None:
        self._slots: list[tuple[File, Any, ExitStack]] = []
        weakref.finalize(self, _close_from, self._slots, 0)

    def keep(self, file: File, enter: Callable[[File, "Shelf"], AbstractContextManager[T]]) -> T:
        if not any(kept is file for kept, _, _ in self._slots):
            _close_from(self._slots, file.depth)
            stack = ExitStack()
            opened: T | RefusedError
            try:
                with guarded("file"):
                    # A proxy, so that what lies on the shelf does not keep the shelf alive.
                    opened = stack.enter_context(enter(file, weakref.proxy(self)))
            except RefusedError as refusal:
                opened = renewed(refusal)  # Each of its slices would fail the same way, slowly.
            self._slots.append((file, opened, stack))
        opened = next(value for kept, value, _ in self._slots if kept is file)
        if isinstance(opened, RefusedError):
            raise renewed(opened)
        return cast(T, opened)

    def close(self) -> None:
        _close_from(self._slots, 0)


def _close_from(slots: list[tuple[File, Any, ExitStack]], depth: int) -> None:
    while slots and slots[-1][0].depth >= depth:
        slots.pop()[2].close()


def renewed(refusal: RefusedError) -> RefusedError:
    """The same refusal without its traceback, which holds on to pixels."""
    return type(refusal)(*refusal.args)


def gunzipped(file: File) -> File:
    @contextmanager
    def open_inner(shelf: Shelf) -> Iterator[IO[bytes]]:
        with file.open(shelf) as packed, gzip.GzipFile(fileobj=packed, mode="rb") as stream:
            yield cast(IO[bytes], stream)

    return replace(file, open=open_inner, packed=True)


@contextmanager
def open_seekable(file: File, shelf: Shelf) -> Iterator[IO[bytes]]:
    """Open a file for a reader that jumps about in it."""
    with file.open(shelf) as stream:
        if not file.packed:
            yield stream
            return
        with spool(iter(lambda: stream.read(limits.MIB), b"")) as copy:
            yield copy


def spool(chunks: Iterable[bytes]) -> IO[bytes]:
    """Store chunks in memory or, if large, in a file that has no name and so outlives no kill."""
    with ExitStack() as on_failure:
        stream = on_failure.enter_context(SpooledTemporaryFile(_SPOOL_IN_MEMORY))
        for chunk in chunks:
            limits.check_volume_bytes(stream.tell() + len(chunk))
            try:
                stream.write(chunk)
                stream.flush()
            except OSError:
                raise BadInputError("no room to unpack it: set TMPDIR to a larger disk") from None
        stream.seek(0)
        on_failure.pop_all()
    return stream
