"""Turning paths into single slices, one at a time, however they are packed."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from covidnets.errors import BadInputError, RefusedError, SkippedError
from covidnets.scans import limits
from covidnets.scans.containers import File, Shelf, gunzipped, renewed
from covidnets.scans.formats import HEAD_BYTES, Format, recognise
from covidnets.scans.guard import guarded
from covidnets.scans.header import NO_HEADER, Header
from covidnets.scans.walking import Allowance, list_archive, walk

# Each has `count_slices` and `open_slices`, and is imported when its format first appears.
_SPLITTERS = {
    Format.DICOM: "covidnets.scans.split_dicom",
    Format.NIFTI: "covidnets.scans.split_nifti",
    Format.TIFF: "covidnets.scans.split_tiff",
}
# Scanners name their files with a number or a UID, and no extension.
_SCAN_NAME = re.compile(
    r"(.*\.(dcm|dicom|dic|ima|nii|png|jpe?g|tiff?|bmp|webp|zip)|(im|img|image|ct|i)?[-_.]?\d[\d._-]*)"
    r"(\.gz)?",
    re.IGNORECASE | re.DOTALL,
)
_ZIPPED_DOCUMENTS = (".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".jar", ".npz", ".pt")


@dataclass(frozen=True, slots=True)
class Source:
    """One input. `read` returns an encoded slice, or raises SkippedError or BadInputError."""

    path: str
    folder: str
    read: Callable[[], bytes] = field(repr=False, compare=False)
    volume: str | None = None
    frame: int | None = None  # from 1, in the order of the file
    header: Header = field(default=NO_HEADER, repr=False, compare=False)


def find_sources(paths: Sequence[Path]) -> Iterator[Source]:
    """Walk files, folders and archives lazily, in natural order, and split what holds many slices.

    The sources share open files: read them from one thread. Reading in order is fastest.
    """
    return _sources(walk(paths))


def sources_in(name: str, data: bytes) -> Iterator[Source]:
    """Like `find_sources`, for a file held in memory."""
    return _sources([File(name, str(Path(name).parent), len(data), lambda _: io.BytesIO(data))])


def _sources(files: Iterable[File]) -> Iterator[Source]:
    # Listing runs ahead of reading, and would otherwise close what reading still needs.
    reading = Shelf()
    with closing(Shelf()) as listing:
        for file in files:
            yield from _expand(file, Allowance(file.size), listing, reading)


def _expand(file: File, allowance: Allowance, listing: Shelf, reading: Shelf) -> Iterator[Source]:
    members = count = refuse = None
    header = NO_HEADER
    try:
        kind = _recognise(file, listing)
        if kind is Format.GZIP:
            file = gunzipped(file)
            kind = _recognise(file, listing)
        with guarded(f"{kind.value} file"):
            if kind is Format.DICOM:
                from covidnets.scans.split_dicom import header_of

                header = header_of(file, listing)
            if kind is Format.ZIP:
                members = list_archive(file, listing, allowance)
                if not members:
                    raise SkippedError("an empty archive")
            elif kind in _SPLITTERS:
                count = import_module(_SPLITTERS[kind]).count_slices(file, listing)
    except RefusedError as refusal:
        refuse = partial(_refuse, renewed(refusal))

    if refuse:
        yield Source(file.path, file.folder, refuse, header=header)
    elif members:
        for member in members:
            yield from _expand(member, allowance, listing, reading)
    elif count:
        for index in range(count):
            read = partial(_read_frame, file, kind, index, reading)
            path = f"{file.path}#{index + 1}" if count > 1 else file.path
            yield Source(path, file.folder, read, file.path, index + 1, header)
    else:
        yield Source(file.path, file.folder, partial(_read_whole, file, reading), header=header)


def _recognise(file: File, shelf: Shelf) -> Format:
    with guarded("file"), file.open(shelf) as stream:
        head = stream.read(HEAD_BYTES)
    name = Path(file.path).name
    if name.lower().endswith(_ZIPPED_DOCUMENTS):
        raise SkippedError("a document, not a scan")
    named_like_scan = _SCAN_NAME.fullmatch(name)
    if not head and not named_like_scan:
        raise SkippedError("an empty file")
    try:
        return recognise(head)
    except SkippedError:
        if named_like_scan:
            raise BadInputError("named like a scan, but damaged or in another format") from None
        raise


def _refuse(refusal: RefusedError) -> NoReturn:
    raise renewed(refusal)


def _read_whole(file: File, shelf: Shelf) -> bytes:
    limits.check_slice_bytes(file.size)
    with guarded("file"), file.open(shelf) as stream:
        data = bytearray()
        while chunk := stream.read(limits.MIB):
            data += chunk
            limits.check_slice_bytes(len(data))
    return bytes(data)


def _read_frame(file: File, kind: Format, index: int, shelf: Shelf) -> bytes:
    with guarded(f"{kind.value} file"):
        data: bytes = shelf.keep(file, import_module(_SPLITTERS[kind]).open_slices)(index)
    limits.check_slice_bytes(len(data))
    return data
