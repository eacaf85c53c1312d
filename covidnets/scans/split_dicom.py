"""Splitting multi-frame DICOM files into single frames, without decoding them."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

from pydicom.dataset import FileMetaDataset
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import read_partial
from pydicom.filewriter import write_file_meta_info
from pydicom.multival import MultiValue
from pydicom.uid import UID

from covidnets.scans.containers import File, Shelf, open_seekable, spool
from covidnets.scans.dicom_file import (
    ITEM,
    PER_FRAME_GROUPS,
    PIXEL_DATA,
    SEQUENCE_END,
    UNDEFINED_LENGTH,
    DicomFile,
)
from covidnets.scans.guard import read_exactly
from covidnets.scans.header import INTEGERS, TEXTS, Header

# Of a deflated file, this many chunks hold the header.
_HEADER_CHUNKS = 16


def header_of(file: File, shelf: Shelf) -> Header:
    fields: dict[str, Any] = {}
    with suppress(Exception), file.open(shelf) as stream:
        dataset = read_partial(
            io.BytesIO(stream.read(1 << 16)), lambda tag, *_: tag >= 0x00290000, force=True
        )
        for name, keyword in TEXTS.items():
            value = dataset.get(keyword) or ""
            fields[name] = "\\".join(value) if isinstance(value, MultiValue) else str(value)
        for name, keyword in INTEGERS.items():
            fields[name] = None if dataset.get(keyword) is None else int(dataset.get(keyword))
        fields["position"] = float(dataset.ImagePositionPatient[2])
        fields["thickness"] = float(dataset.SliceThickness)
    return Header(**fields)


def count_slices(file: File, shelf: Shelf) -> int | None:
    """How many slices to split the file into, or None to send it whole."""
    with file.open(shelf) as stream:
        dicom = DicomFile(
            stream, lambda chunks: io.BytesIO(b"".join(islice(chunks, _HEADER_CHUNKS)))
        )
    return dicom.frame_count if dicom.frame_count > 1 else None


@contextmanager
def open_slices(file: File, shelf: Shelf) -> Iterator[Callable[[int], bytes]]:
    with ExitStack() as stack:
        stream = stack.enter_context(open_seekable(file, shelf))
        dicom = DicomFile(stream, lambda chunks: stack.enter_context(spool(chunks)))
        header = _header_of_one_frame(dicom)
        yield lambda index: header + _frame(dicom, index)


def _header_of_one_frame(dicom: DicomFile) -> bytes:
    """The file's own header, byte for byte, except that it counts one frame."""
    meta = FileMetaDataset({element.tag: element for element in dicom.meta.values()})
    meta.TransferSyntaxUID = UID(dicom.syntax)
    meta.FileMetaInformationGroupLength = 0  # pydicom fills it in.
    start = DicomBytesIO()
    write_file_meta_info(start, meta, enforce_standard=False)

    dicom.index()
    body = bytearray(read_exactly(dicom.stream, dicom.start, dicom.end - dicom.start))
    if count := dicom.elements.raw("NumberOfFrames"):
        at = count.value_tell - dicom.start
        body[at : at + count.length] = b"1".ljust(count.length)
    return bytes(128) + b"DICM" + start.getvalue() + body


def _frame(dicom: DicomFile, index: int) -> bytes:
    group, pixels = dicom.group_bytes(index), dicom.frame_bytes(index)
    pixels += bytes(len(pixels) % 2)
    parts = [dicom.pack(PER_FRAME_GROUPS, len(group), b"SQ"), group] if group else []
    if dicom.encapsulated:
        parts += [dicom.pack(PIXEL_DATA, UNDEFINED_LENGTH, b"OB"), dicom.pack(ITEM, 0)]
        parts += [dicom.pack(ITEM, len(pixels)), pixels, dicom.pack(SEQUENCE_END, 0)]
    else:
        parts += [dicom.pack(PIXEL_DATA, len(pixels), b"OW"), pixels]
    return b"".join(parts)
