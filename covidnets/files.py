"""Writing files so that a kill or a full disk leaves the old content whole."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from uuid import uuid4

PARTIAL_FILES = f".{'[0-9a-f]' * 32}.partial"


def write_atomically(path: Path, content: bytes | str | Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            for chunk in [content] if isinstance(content, str | bytes | bytearray) else content:
                file.write(chunk.encode() if isinstance(chunk, str) else chunk)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Clear up after writers that were killed. No writer may be at work in the folder."""
    for path in folder.rglob(PARTIAL_FILES):
        path.unlink()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
