"""Turning inputs into single slices, one at a time, however they are packed."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from covidnets.errors import BadInputError, RefusedError, SkippedError, UsageError
from covidnets.scans import limits
from covidnets.scans.formats import HEAD_BYTES, UNKNOWN, VOLUMES, Format, recognise
from covidnets.scans.frames import Frame
from covidnets.scans.guard import as_refusal, guarded
from covidnets.scans.header import NO_HEADER, Header
from covidnets.scans.reading import split
from covidnets.scans.streams import DiskFile, File, OpenFiles, Part, read_up_to
from covidnets.scans.volumes import Volume, split_array
from covidnets.scans.walking import Allowance, list_archive, walk

if TYPE_CHECKING:
    from pydicom import Dataset

# Scanners name their files with a code, a number or a UID, and often no extension.
_SCAN_NAME = re.compile(
    r"(.*\.(dcm|dicom|dic|ima|nii|nrrd|nhdr|mha|mhd|png|jpe?g|tiff?|bmp|webp|zip)"
    r"|.*\.\d+|[^.]*\d[^.]*)(\.gz)?",
    re.IGNORECASE | re.DOTALL,
)
# Any other file that is empty or holds only zeros may be a slice that a copy has lost.
_OTHER_NAME = re.compile(
    r".*\.(txt|log|md|csv|json|xml|html?|pdf|ini|inf|lnk|lock|py|sh|db|ok|done)"
    r"|_*(readme|license|version|lock(file)?|done|success|icon\r)",
    re.IGNORECASE | re.DOTALL,
)
_ZIPPED_DOCUMENTS = (".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".jar", ".npz", ".pt")
_VOLUME_NAME = re.compile(r".*\.(nii|nrrd|nhdr|mh[ad]|zip)(\.gz)?", re.IGNORECASE | re.DOTALL)
_VOXELS_NAME = re.compile(r"(.*)\.(img|z?raw)(\.gz|\.bz2)?", re.IGNORECASE | re.DOTALL)
_HEADER_ENDS = (".hdr", ".hdr.gz", ".HDR", ".mhd", ".MHD", ".nhdr")


@dataclass(frozen=True, slots=True)
class Source:
    """One input. `read` gives a slice that names nobody, or raises a RefusedError."""

    path: str
    folder: str
    read: Callable[[], bytes] = field(repr=False, compare=False)
    volume: str | None = None
    frame: int | None = None  # from 1, in the order of the file
    header: Header = field(default=NO_HEADER, repr=False, compare=False)
    origin: Path | None = field(default=None, compare=False)  # the file on disk that lists it
    stamp: str = field(default="", compare=False)  # changes when its content may have
    refusal: RefusedError | None = field(default=None, compare=False)  # if listing has found one


type Input = str | os.PathLike[str] | bytes | IO[bytes] | Dataset | Volume | Source


def find_sources(paths: Sequence[Path]) -> Iterator[Source]:
    """Walk files, folders and archives lazily, in natural order, and split what holds many slices.

    The sources share open files: read them from one thread. Reading in order is fastest.
    """
    return _Lister().sources(walk(paths))


def sources_in(name: str, data: bytes) -> Iterator[Source]:
    """Like `find_sources`, for a file held in memory."""
    return _Lister().sources([File.of(name, data)])


def sources_of(inputs: "Input | Iterable[Input]") -> Iterator[Source]:
    """The slices in one input or many: first those of paths, then those held in memory."""
    is_one = isinstance(inputs, str | bytes | bytearray | memoryview) or any(
        hasattr(inputs, name) for name in ("read", "save_as", "__array__")
    )
    items: list[Any] = [*inputs] if isinstance(inputs, Iterable) and not is_one else [inputs]
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    names = [item.name for item in items if isinstance(item, Volume) and item.name]
    if len(set(names)) < len(names):
        raise UsageError("two volumes have the same name, and would be taken for one")
    # Every item is looked at now, so that a wrong one is refused before any work is done.
    others = [
        _in_memory(item, index)
        for index, item in enumerate(items)
        if not isinstance(item, str | os.PathLike)
    ]
    return (source for sources in (find_sources(paths), *others) for source in sources)


def _in_memory(item: Any, index: int) -> Iterable[Source]:
    if isinstance(item, Source):
        return [item]
    if isinstance(item, Volume):
        name = item.name or f"<volume {index}>"
        return _Lister().listed(File.of(name, b""), "volume", partial(split_array, item), True)
    if isinstance(item, bytes | bytearray | memoryview):
        return sources_in(f"<bytes {index}>", bytes(item))
    if hasattr(item, "save_as"):
        return _dataset_sources(item, f"<dataset {index}>")
    if hasattr(item, "read") and isinstance(item.read(0), bytes):
        return _stream_sources(item, f"<file {index}>")
    raise UsageError(
        f"cannot classify a {type(item).__name__}. Pass paths, bytes, files opened in binary mode, "
        "pydicom datasets, or an array of Hounsfield units with its geometry: "
        "covidnets.Volume(array, spacing=(slice_mm, row_mm, column_mm))"
    )


def _stream_sources(stream: IO[bytes], name: str) -> Iterator[Source]:
    if getattr(stream, "seekable", bool)():
        stream.seek(0)  # A buffer that was just written stands at its end.
    yield from sources_in(name, read_up_to(stream, limits.check_volume_bytes))


def _dataset_sources(dataset: "Dataset", name: str) -> Iterator[Source]:
    from pydicom import dcmwrite

    def parts() -> list[Part]:
        data = io.BytesIO()
        has_syntax = "TransferSyntaxUID" in getattr(dataset, "file_meta", ())
        dcmwrite(data, dataset, implicit_vr=None if has_syntax else True)
        return split(File.of(name, data.getvalue()), Format.DICOM, OpenFiles())

    return _Lister().listed(File.of(name, b""), "data set", parts)


class _Lister:
    def __init__(self) -> None:
        # Listing runs ahead of reading, and would otherwise close what reading still needs.
        self._listing, self._reading = OpenFiles(), OpenFiles()
        self._volumes: set[str] = set()  # so that a header and its voxels are listed once

    def sources(self, files: Iterable[File]) -> Iterator[Source]:
        with closing(self._listing):
            for file in files:
                yield from self._expand(file, Allowance(file.size))

    def _expand(self, file: File, allowance: Allowance) -> Iterator[Source]:
        if file.path in self._volumes:
            return
        name = os.path.basename(file.path)  # noqa: PTH119
        if header := self._header_of(file, name):
            yield from self._expand(header, allowance)
            return
        kind = None
        try:
            file, kind = self._recognise(file, name)
            if kind is Format.ZIP:
                with guarded(kind.value):
                    members = list_archive(file, self._listing, allowance)
        except Exception as error:
            refusal = as_refusal(error)
            is_volume = kind is Format.ZIP or bool(_VOLUME_NAME.fullmatch(name))
            yield from self.listed(file, "file", lambda: [Part(refusal)], is_volume)
            return
        if kind is Format.ZIP:
            for member in members:
                yield from self._expand(member, allowance)
        elif kind:
            parts = partial(split, file, kind, self._listing)
            yield from self.listed(file, kind.value, parts, kind in VOLUMES)

    def _header_of(self, file: File, name: str) -> File | None:
        """The header of the same name, if the file holds a detached volume's voxels."""
        if voxels := _VOXELS_NAME.fullmatch(name):
            for header in filter(None, (file.beside(voxels[1] + end) for end in _HEADER_ENDS)):
                with suppress(RefusedError):
                    if self._recognise(header, "")[1] in VOLUMES:
                        return header
        return None

    def _recognise(self, file: File, name: str) -> tuple[File, Format | None]:
        """The file, unpacked if it is gzip, and its format. Hidden clutter has none."""
        for is_inner in (False, True):
            with guarded("file"), file.open(self._listing) as stream:
                head = stream.read(HEAD_BYTES)
            if (kind := recognise(head)) is not Format.GZIP or is_inner:
                break
            file = file.unpacked()
        if name.lower().endswith(_ZIPPED_DOCUMENTS):
            raise SkippedError("a document, not a scan")
        if kind or name.startswith("."):
            return file, kind
        if re.search(r"(?i)\.z?raw(\.gz)?$", name):
            raise SkippedError("raw voxels, which only a header can describe")
        if not head.strip(b"\0") and not _OTHER_NAME.fullmatch(name):
            raise BadInputError(
                "the file starts with nothing but zeros" if head else "the file is empty"
            )
        if _SCAN_NAME.fullmatch(name):
            raise BadInputError("named like a scan, but damaged or in another format")
        raise SkippedError(UNKNOWN if head else "an empty file")

    def listed(
        self, file: File, what: str, find: Callable[[], list[Part]], is_volume: bool = False
    ) -> Iterator[Source]:
        try:
            with guarded(what):
                parts = find()
        except Exception as error:
            parts = [Part(as_refusal(error))]
        data = parts[0].data_file or file
        if is_volume:
            self._volumes.update((file.path, data.path))
        disks = tuple(dict.fromkeys(filter(None, (file.disk, data.disk))))
        origin = Path(file.disk.path) if file.disk else None
        folder, stamp = str(Path(file.path).parent), " ".join(disk.stamp for disk in disks)
        for number, (read, header, _) in enumerate(parts, 1):
            refusal = read if isinstance(read, RefusedError) else None
            is_frame = len(parts) > 1 or (is_volume and not refusal)
            yield Source(
                f"{file.path}#{number}" if len(parts) > 1 else file.path,
                folder,
                partial(_read, read, what, disks, self._reading),
                file.path if is_frame or (is_volume and isinstance(read, BadInputError)) else None,
                number if is_frame else None,
                header,
                origin,
                stamp,
                refusal,
            )


def _read(
    read: Callable[[OpenFiles], Frame | bytes] | RefusedError,
    what: str,
    disks: Sequence[DiskFile],
    files: OpenFiles,
) -> bytes:
    if isinstance(read, RefusedError):
        raise as_refusal(read)
    try:
        with guarded(what):
            found = read(files)
        return found if isinstance(found, bytes) else found.encode()
    except Exception as error:
        raise as_refusal(error) from None
    finally:
        for disk in disks:  # Afterwards, to see a change during the reading too.
            disk.require_unchanged()
