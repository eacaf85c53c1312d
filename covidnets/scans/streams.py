"""Reaching files inside other files, again and again, with little held open."""

import io
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple, cast

from isal import igzip, isal_zlib  # They unpack in half of zlib's time.

from covidnets.errors import BadInputError, RefusedError
from covidnets.scans import limits
from covidnets.scans.frames import Frame
from covidnets.scans.guard import as_refusal, guarded
from covidnets.scans.header import NO_HEADER, Header

_SPOOL_IN_MEMORY = 16 * limits.MIB
_CHUNK_BYTES = 1 << 16
ZLIB_OR_GZIP = partial(isal_zlib.decompressobj, zlib.MAX_WBITS | 32)
CHANGED = "it has changed since it was listed: run again"


class DiskFile:
    """A file on disk as it was when listed. It refuses to be read as anything else."""

    __slots__ = ("_absolute", "_start", "path", "stamp")

    def __init__(self, path: str, status: os.stat_result) -> None:
        self.path, self.stamp = path, _stamp(status)
        self._absolute = str(Path(path).absolute())  # The working directory may change.
        self._start: int | None = None

    def open(self, _: "OpenFiles") -> IO[bytes]:
        try:
            stream = Path(self._absolute).open("rb")  # noqa: SIM115
        except OSError as error:
            raise unreadable(error) from None
        # Some file systems keep times in whole seconds, so the start of the content counts too.
        start = zlib.crc32(stream.peek())
        if self._start not in (None, start):
            stream.close()
            raise BadInputError(CHANGED)
        self._start = start
        return stream

    def require_unchanged(self) -> None:
        try:
            status = Path(self._absolute).stat()
        except OSError as error:
            raise unreadable(error) from None
        if _stamp(status) != self.stamp:
            raise BadInputError(CHANGED)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def unreadable(error: OSError) -> BadInputError:
    return BadInputError(f"cannot be read: {(error.strerror or 'unknown cause').lower()}")


@dataclass(frozen=True, slots=True, eq=False)
class File:
    """A file on disk, in memory or in an archive."""

    path: str
    size: int  # as stored
    open: Callable[["OpenFiles"], AbstractContextManager[IO[bytes]]]
    beside: Callable[[str], "File | None"] = lambda _: None  # finds a file in or below its folder
    disk: DiskFile | None = None  # what holds it
    depth: int = 0  # how many archives lie around it
    packed: bool = False  # whether seeking back means unpacking it from the start
    single: bool = False  # whether it must hold just one slice

    @classmethod
    def of(cls, name: str, data: bytes, single: bool = False) -> "File":
        return cls(name, len(data), lambda _: io.BytesIO(data), single=single)

    def check_count(self, slices: int) -> None:
        limits.check_frames(slices)
        if self.single and slices > 1:
            raise BadInputError("the file holds several slices: split it first, as the client does")

    def unpacked(self, new_codec: Callable[[], Any] | None = None, start: int = 0) -> "File":
        """What this gzip file holds, or with a codec, what the data from `start` on does."""

        @contextmanager
        def open_inner(files: OpenFiles) -> Iterator[IO[bytes]]:
            with self.open(files) as stream:
                stream.seek(start)
                with _unpacking(stream, new_codec) as inner:
                    yield inner

        return replace(self, open=open_inner, packed=True)


class Part(NamedTuple):
    """One slice of a file. `read` gives what the server needs, unless it is known to be refused."""

    read: Callable[["OpenFiles"], Frame | bytes] | RefusedError
    header: Header = NO_HEADER
    data_file: File | None = None  # if the pixels lie in another file


class OpenFiles:
    """Keeps the latest container at each depth open, so reading in order opens each one once."""

    def __init__(self) -> None:
        self._slots: list[tuple[File, Any, ExitStack]] = []
        weakref.finalize(self, _close_from, self._slots, 0)

    def keep[T](
        self, file: File, enter: Callable[[File, "OpenFiles"], AbstractContextManager[T]]
    ) -> T:
        if not any(kept is file for kept, _, _ in self._slots):
            _close_from(self._slots, file.depth)
            stack = ExitStack()
            opened: T | RefusedError
            try:
                with guarded("file"):
                    # A proxy, so that what is kept open does not keep its keeper alive.
                    opened = stack.enter_context(enter(file, weakref.proxy(self)))
            except RefusedError as refusal:
                opened = as_refusal(refusal)  # Each of its slices would fail the same way, slowly.
            self._slots.append((file, opened, stack))
        opened = next(value for kept, value, _ in self._slots if kept is file)
        if isinstance(opened, RefusedError):
            raise as_refusal(opened)
        return cast(T, opened)

    def close(self) -> None:
        _close_from(self._slots, 0)


def _close_from(slots: list[tuple[File, Any, ExitStack]], depth: int) -> None:
    while slots and slots[-1][0].depth >= depth:
        slots.pop()[2].close()


def _unpacking(stream: IO[bytes], new_codec: Callable[[], Any] | None) -> IO[bytes]:
    if new_codec:
        return io.BufferedReader(_Decompressed(stream, new_codec))
    return cast(IO[bytes], igzip.GzipFile(fileobj=stream, mode="rb"))  # type: ignore[no-untyped-call]


class _Decompressed(io.RawIOBase):
    """What `gzip.open` is to gzip files, for zlib, deflate and bzip2 data inside other files."""

    def __init__(self, packed: IO[bytes], new_codec: Callable[[], Any]) -> None:
        self._packed, self._start, self._new_codec = packed, packed.tell(), new_codec
        self._codec, self._at = new_codec(), 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def readinto(self, buffer: Any) -> int:
        chunk = b""
        while not chunk and not self._codec.eof:
            packed = getattr(self._codec, "unconsumed_tail", b"")
            if not packed and getattr(self._codec, "needs_input", True):
                packed = self._packed.read(_CHUNK_BYTES)
            if not (chunk := self._codec.decompress(packed, len(buffer))) and not packed:
                raise EOFError
        buffer[: len(chunk)] = chunk
        self._at += len(chunk)
        return len(chunk)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + self._at if whence == os.SEEK_CUR else offset
        if target < self._at:
            self._packed.seek(self._start)
            self._codec, self._at = self._new_codec(), 0
        while self._at < target and self.read(min(target - self._at, limits.MIB)):
            pass
        return self._at


def read_exactly(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    data = stream.read(size)
    if len(data) != size:
        raise BadInputError("the file is truncated")
    return data


def read_whole(file: File, files: OpenFiles) -> bytes:
    """All of a file that holds one slice."""
    limits.check_slice_bytes(file.size)
    with file.open(files) as stream:
        return read_up_to(stream, limits.check_slice_bytes)


def read_up_to(stream: IO[bytes], check_size: Callable[[int], None]) -> bytes:
    chunks, size = [], 0
    while chunk := stream.read(limits.MIB):
        chunks.append(chunk)
        check_size(size := size + len(chunk))
    return b"".join(chunks)


@contextmanager
def open_seekable(file: File, files: OpenFiles) -> Iterator[IO[bytes]]:
    """Open a file for a reader that jumps about in it."""
    with file.open(files) as stream:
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
