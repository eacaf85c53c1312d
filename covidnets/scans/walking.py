"""Listing the files in folders and zip archives, in an order that a person would choose."""

import os
import re
import stat
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NoReturn, cast

from covidnets.errors import BadInputError, RefusedError, SkippedError
from covidnets.scans import limits
from covidnets.scans.guard import Metered
from covidnets.scans.streams import DiskFile, File, OpenFiles, open_seekable, unreadable

# What systems and tools keep for themselves. Other hidden names may well be scans: ".625 mm chest".
_CLUTTER = re.compile(
    r"__macosx|thumbs\.db|desktop\.ini|\$recycle\.bin|system volume information|\._.*|\..*\.partial"
    r"|\.(ds_store|git|hg|svn|dvc|datalad|venv|cache|trash.*|spotlight.*|fseventsd|temporaryitems|appledouble"
    r"|snapshots?|zfs|thumbnails|ipynb_checkpoints|\w+_cache|covidnets.*)",
    re.IGNORECASE,
)
_ENCRYPTED = 1


def walk(paths: Sequence[Path]) -> Iterator[File]:
    """Every file at or below the paths, once. What cannot be reached fails when it is opened."""
    # Only folders and the files that were named or linked, so that it does not grow with slices.
    seen: set[Path] = set()
    # The index of a DICOM export stands for the export.
    pending: list[tuple[Path, Path | None]] = [
        (path.parent if path.name.upper() == "DICOMDIR" and os.path.isfile(path) else path, None)  # noqa: PTH113
        for path in reversed(paths)
    ]
    while pending:
        path, real_folder = pending.pop()
        try:
            status = path.stat()
            if real_folder and not stat.S_ISDIR(status.st_mode) and not path.is_symlink():
                if real_folder / path.name in seen:
                    continue
            else:
                real = path.resolve()
                is_listed = real.parent in seen and not _CLUTTER.fullmatch(real.name)
                if real in seen or (is_listed and not stat.S_ISDIR(status.st_mode)):
                    continue
                if stat.S_ISDIR(status.st_mode):
                    names = (child.name for child in path.iterdir())
                    names = (name for name in names if not _CLUTTER.fullmatch(name))
                    pending += [(path / name, real) for name in sorted(names, key=_natural)[::-1]]
                    seen.add(real)
                    continue
                seen.add(real)
        except OSError as error:
            yield _unreachable(path, unreadable(error))
            continue
        if stat.S_ISREG(status.st_mode):
            yield _on_disk(path, status)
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


def list_archive(archive: File, files: OpenFiles, allowance: Allowance) -> list[File]:
    if archive.depth >= limits.MAX_ARCHIVE_DEPTH:
        raise BadInputError(f"archives are nested past the limit of {limits.MAX_ARCHIVE_DEPTH}")
    members = [member for member in files.keep(archive, _open_zip).infolist() if member.filename]
    members = [member for member in members if not member.is_dir()]
    allowance.spend(members)
    # Old Windows tools separate folders with backslashes.
    named = [
        (PurePosixPath(each.filename.replace("\\", "/").lstrip("/")), each) for each in members
    ]
    named.sort(key=lambda pair: [_natural(part) for part in pair[0].parts])
    found: dict[PurePosixPath, File] = {}

    def as_file(name: PurePosixPath, member: zipfile.ZipInfo) -> File:
        found[name] = File(
            f"{archive.path}/{name}",
            member.file_size,
            partial(_open_member, archive, member),
            lambda other: found.get(name.parent / other),
            archive.disk,
            archive.depth + 1,
            packed=True,
        )
        return found[name]

    listed = [as_file(*pair) for pair in named if not any(map(_CLUTTER.fullmatch, pair[0].parts))]
    if not listed:
        raise SkippedError("an empty archive")
    return listed


def _natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts slice 2 before slice 10."""
    parts = re.split(r"([0-9]{1,100})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _on_disk(path: Path, status: os.stat_result) -> File:
    disk = DiskFile(str(path), status)
    return File(disk.path, status.st_size, disk.open, partial(_beside, disk.path), disk)


def _beside(path: str, name: str) -> File | None:
    """A header may name any path, and a link may lead anywhere: neither may leave its folder."""
    folder = Path(path).parent
    with suppress(OSError, ValueError):
        status = (folder / name).stat()
        if stat.S_ISREG(status.st_mode) and (folder / name).resolve().is_relative_to(
            folder.resolve()
        ):
            return _on_disk(folder / name, status)
    return None


def _unreachable(path: Path, refusal: RefusedError) -> File:
    def refuse(_: OpenFiles) -> NoReturn:
        raise refusal

    return File(str(path), 0, refuse)


@contextmanager
def _open_zip(archive: File, files: OpenFiles) -> Iterator[zipfile.ZipFile]:
    with open_seekable(archive, files) as stream:
        # zipfile reads the whole index at once, however large the archive says it is.
        reason = "the archive lists more files than the limit allows"
        metered = Metered(stream, limits.MAX_ARCHIVE_INDEX_BYTES, 100, reason)
        with zipfile.ZipFile(cast(IO[bytes], metered)) as opened:
            opened.fp = stream
            yield opened


def _open_member(archive: File, member: zipfile.ZipInfo, files: OpenFiles) -> IO[bytes]:
    if member.flag_bits & _ENCRYPTED:
        raise BadInputError("the archive is encrypted: unpack it first")
    # zipfile cannot bound how much bzip2 or LZMA data it unpacks in one step.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadInputError("the archive's compression is not deflate: unpack it first")
    return files.keep(archive, _open_zip).open(member)
