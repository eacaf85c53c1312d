"""Listing the files in folders and zip archives, in an order that a person would choose."""

import os
import re
import stat
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NoReturn, cast

from covidnets.errors import BadInputError, RefusedError, SkippedError
from covidnets.scans import limits
from covidnets.scans.containers import File, Shelf, open_seekable
from covidnets.scans.guard import Metered

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information")
_ENCRYPTED = 1


def walk(paths: Sequence[Path]) -> Iterator[File]:
    """Every file at or below the paths, once. What cannot be reached fails when it is opened."""
    seen: set[str] = set()
    # The index of a DICOM export stands for the export.
    pending = [
        path.parent if path.name.upper() == "DICOMDIR" and os.path.isfile(path) else path  # noqa: PTH113
        for path in reversed(paths)
    ]
    while pending:
        path = pending.pop()
        try:
            real = os.path.realpath(path)
            if real in seen:
                continue
            seen.add(real)
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                children = (child for child in path.iterdir() if not _is_clutter(child.name))
                pending += sorted(children, key=lambda child: _natural(child.name), reverse=True)
                continue
        except OSError as error:
            yield _unreachable(path, _unreadable(error))
            continue
        if stat.S_ISREG(status.st_mode):
            yield File(str(path), str(path.parent), status.st_size, partial(_open_on_disk, real))
        else:
            yield _unreachable(path, SkippedError("a pipe, socket or device, not a file"))


class Allowance:
    """What one archive, with all the archives inside it, may unpack to."""

    def __init__(self, packed_size: int) -> None:
        by_ratio = max(limits.SMALL_ARCHIVE_BYTES, limits.MAX_ARCHIVE_RATIO * packed_size)
        self._bytes = min(limits.MAX_ARCHIVE_BYTES, by_ratio)
        self._files = limits.MAX_ARCHIVE_FILES

    def spend(self, members: Sequence[zipfile.ZipInfo]) -> None:
        size = sum(member.file_size for member in members)
        if len(members) > self._files:
            raise BadInputError(f"more than the limit of {limits.MAX_ARCHIVE_FILES:,} files")
        if size > self._bytes:
            raise BadInputError("the archive expands past the limit: unpack it yourself")
        self._files -= len(members)
        self._bytes -= size


def list_archive(archive: File, shelf: Shelf, allowance: Allowance) -> list[File]:
    if archive.depth >= limits.MAX_ARCHIVE_DEPTH:
        raise BadInputError(f"archives are nested past the limit of {limits.MAX_ARCHIVE_DEPTH}")
    members = [member for member in shelf.keep(archive, _open_zip).infolist() if member.filename]
    members = [member for member in members if not member.is_dir()]
    allowance.spend(members)
    # Old Windows tools separate folders with backslashes.
    named = [
        (PurePosixPath(each.filename.replace("\\", "/").lstrip("/")), each) for each in members
    ]
    named.sort(key=lambda pair: [_natural(part) for part in pair[0].parts])
    return [
        File(
            f"{archive.path}/{name}",
            f"{archive.path}/{name}".rpartition("/")[0],
            member.file_size,
            partial(_open_member, archive, member),
            archive.depth + 1,
            packed=True,
        )
        for name, member in named
        if not any(map(_is_clutter, name.parts))
    ]


def _natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts slice 2 before slice 10."""
    parts = re.split(r"([0-9]{1,100})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _is_clutter(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name.lower() in _CLUTTER


def _unreadable(error: OSError) -> BadInputError:
    return BadInputError(f"cannot be read: {(error.strerror or 'unknown cause').lower()}")


def _unreachable(path: Path, refusal: RefusedError) -> File:
    def refuse(_: Shelf) -> NoReturn:
        raise refusal

    return File(str(path), str(path.parent), 0, refuse)


def _open_on_disk(path: str, _: Shelf) -> IO[bytes]:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise _unreadable(error) from None


@contextmanager
def _open_zip(archive: File, shelf: Shelf) -> Iterator[zipfile.ZipFile]:
    with open_seekable(archive, shelf) as stream:
        # zipfile reads the whole index at once, however large the archive says it is.
        reason = "the archive lists more files than the limit allows"
        metered = Metered(stream, limits.MAX_ARCHIVE_INDEX_BYTES, 100, reason)
        with zipfile.ZipFile(cast(IO[bytes], metered)) as opened:
            opened.fp = stream
            yield opened


def _open_member(archive: File, member: zipfile.ZipInfo, shelf: Shelf) -> IO[bytes]:
    if member.flag_bits & _ENCRYPTED:
        raise BadInputError("the archive is encrypted: unpack it first")
    # zipfile cannot bound how much bzip2 or LZMA data it unpacks in one step.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadInputError("the archive's compression is not deflate: unpack it first")
    return shelf.keep(archive, _open_zip).open(member)
