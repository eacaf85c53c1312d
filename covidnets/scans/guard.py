"""Keeping what libraries say about a file, which may quote patient data, away from the user."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from covidnets.errors import BadInputError, RefusedError


class _Silence:
    """Warning filters and loggers are global, so threads that read at once share one silence."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._undo = ExitStack()
        self._sink = logging.NullHandler()

    def __enter__(self) -> None:
        with self._lock:
            self._readers += 1
            if self._readers > 1:
                return
            self._undo.enter_context(warnings.catch_warnings(action="ignore"))
            for logger in map(logging.getLogger, ("PIL", "pydicom")):
                self._undo.callback(setattr, logger, "propagate", logger.propagate)
                self._undo.callback(logger.removeHandler, self._sink)
                logger.propagate = False
                logger.addHandler(self._sink)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._undo.close()


_SILENCE = _Silence()


def damaged(what: str) -> BadInputError:
    return BadInputError(f"the {what} is damaged or truncated")


@contextmanager
def guarded(what: str) -> Iterator[None]:
    """Run a parser quietly, and turn however it fails into a refusal of this one input."""
    try:
        with _SILENCE:
            yield
    except RefusedError as refusal:
        raise refusal from None
    except ImportError:
        raise  # A broken installation is not the file's fault.
    except Exception:
        raise damaged(what) from None


class Metered:
    """A stream that refuses once a library has asked it for too much, or too often."""

    def __init__(self, stream: IO[bytes], max_bytes: int, max_reads: int, reason: str) -> None:
        self.seek, self.tell = stream.seek, stream.tell
        self._read, self._reason = stream.read, reason
        self._bytes_left, self._reads_left = max_bytes, max_reads

    def read(self, size: int = -1) -> bytes:
        self._bytes_left -= size
        self._reads_left -= 1
        if self._bytes_left < 0 or self._reads_left < 0:  # Spare each element a call.
            self.check()
        return self._read(size)

    def check(self) -> None:
        if self._bytes_left < 0 or self._reads_left < 0:
            raise BadInputError(self._reason)


def read_exactly(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    data = stream.read(size)
    if len(data) != size:
        raise BadInputError("the file is truncated")
    return data
