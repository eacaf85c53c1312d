"""Keeping what libraries say about a file, which may quote patient data, away from the user."""

import logging
import struct
import threading
import traceback
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import msgspec
from isal import isal_zlib

from covidnets.errors import BadInputError, RefusedError

_PARSERS = ("PIL", "imagecodecs", "nibabel", "nrrd", "pydicom", "tifffile", "zipfile")
# Readers written in C leave no frame in a traceback, but have exceptions of their own.
_DATA_ERRORS: Any = (
    OSError,
    EOFError,
    zlib.error,
    isal_zlib.error,
    struct.error,
    msgspec.DecodeError,
)


class _Silence:
    """Warning filters and loggers are global, so threads that read at once share one silence."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._undo = ExitStack()
        self._loggers = [logging.getLogger(name) for name in _PARSERS]
        self._sink: list[logging.Handler] = [logging.NullHandler()]

    def __enter__(self) -> None:
        with self._lock:
            self._readers += 1
            if self._readers > 1:
                return
            self._undo.enter_context(warnings.catch_warnings(action="ignore"))
            self._before = [(each, each.propagate, each.handlers) for each in self._loggers]
            for logger in self._loggers:
                logger.propagate, logger.handlers = False, self._sink

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._undo.close()
                for logger, propagate, handlers in self._before:
                    logger.propagate, logger.handlers = propagate, handlers


_SILENCE = _Silence()


def damaged(what: str) -> BadInputError:
    return BadInputError(f"the {what} is damaged or truncated")


@contextmanager
def guarded(what: str) -> Iterator[None]:
    """Run parsers quietly, and turn their failures into a refusal. Our own faults pass through."""
    try:
        with _SILENCE:
            yield
    except RefusedError as refusal:
        raise refusal from None
    except Exception as error:
        is_parser = isinstance(error, _DATA_ERRORS) or any(
            frame.f_globals.get("__name__", "").partition(".")[0] in _PARSERS
            or frame.f_code.co_filename.startswith("imagecodecs")  # Cython names no module.
            for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        if is_parser and not isinstance(error, ImportError):
            raise damaged(what) from None
        raise


def as_refusal(error: Exception) -> RefusedError:
    """A refusal without a traceback, which holds on to pixels. A fault costs one input only."""
    if isinstance(error, RefusedError):
        return type(error)(*error.args)
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    where = f"{frame.f_globals.get('__name__')}, line {line}"
    return BadInputError(
        f"a fault in covidnets, not in the file: {type(error).__name__} in {where}"
    )


class Metered:
    """A stream that refuses once a library has asked it for too much, or too often."""

    def __init__(self, stream: IO[bytes], max_bytes: int, max_reads: int, reason: str) -> None:
        self._stream, self._at, self._reason = stream, stream.tell(), reason
        self._bytes_left, self._reads_left = max_bytes, max_reads

    def read(self, size: int = -1) -> bytes:
        self._bytes_left -= size
        self._reads_left -= 1
        if self._bytes_left < 0 or self._reads_left < 0:  # Spare each element a call.
            self.check()
        data = self._stream.read(size)
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = self._stream.seek(offset, whence)
        return self._at

    def tell(self) -> int:
        return self._at  # A file would ask the system, for each element.

    def check(self) -> None:
        if self._bytes_left < 0 or self._reads_left < 0:
            raise BadInputError(self._reason)
