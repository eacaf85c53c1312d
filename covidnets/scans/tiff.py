"""TIFF files, page by page."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

from covidnets.errors import BadInputError
from covidnets.scans import limits
from covidnets.scans.codestreams import JpegHeader
from covidnets.scans.frames import Frame
from covidnets.scans.guard import damaged
from covidnets.scans.pictures import ORIENTATION, as_frame
from covidnets.scans.streams import File, OpenFiles, Part, open_seekable, read_exactly

# The other kinds are pictures of their own, whose decoders would trust the size in them.
_COMPRESSIONS = ("NONE", "LZW", "DEFLATE", "ADOBE_DEFLATE", "PACKBITS", "ZSTD", "LZMA", "JPEG")


def split_tiff(file: File, files: OpenFiles) -> list[Part]:
    with _open(file, files) as tiff:
        pages = []
        for index, page in enumerate(tiff.pages):
            limits.check_frames(index + 1)
            pages += [] if page.is_reduced else [index]
        # tifffile takes a chain of pages that breaks off for complete.
        end = tiff.pages.next_page_offset
        if not end or any(read_exactly(tiff.filehandle, end, tiff.tiff.offsetsize)):
            raise damaged("TIFF file")
    file.check_count(len(pages))
    return [Part(partial(_read_page, file, index)) for index in pages or [0]]


@contextmanager
def _open(file: File, files: OpenFiles) -> Iterator[Any]:
    """Without the special cases for microscopes, which load every page at once."""
    plain: dict[str, Any] = dict.fromkeys(("is_lsm", "is_ndpi", "is_scanimage"), False)
    with open_seekable(file, files) as stream, TiffFile(stream, name="tiff", **plain) as tiff:
        yield tiff


def _read_page(file: File, index: int, files: OpenFiles) -> Frame:
    tiff = files.keep(file, _open)
    page = tiff.pages[index]
    _check(page, tiff)
    values = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    values = np.moveaxis(values, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    if page.photometric == PHOTOMETRIC.PALETTE and np.ndim(page.colormap) == 2:
        palette = page.colormap.T
        values = palette.take(values[..., 0], axis=0, mode="clip")
        values = (values >> 8 if palette.max() > 255 else values).astype(np.uint8)
    elif page.bitspersample < 8:
        values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    if (
        page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED)
        and values.dtype.kind == "u"
    ):
        values = ~values
    if page.photometric == PHOTOMETRIC.SEPARATED and values.shape[2] == 4:
        values = (values[..., :3] * (values[..., 3:] / np.iinfo(values.dtype).max)).astype(
            values.dtype
        )
    return as_frame(values, page.tags.valueof(ORIENTATION, 1))


def _check(page: Any, tiff: Any) -> None:
    """tifffile leaves out tags and fills in strips that it cannot read."""
    counter = tiff.tiff.tagnoformat
    (tags,) = struct.unpack(
        counter, read_exactly(tiff.filehandle, page.offset, tiff.tiff.tagnosize)
    )
    sizes = (*page.shaped, *page.chunks, page.bitspersample, *page.databytecounts)
    if tags != len(page.tags) or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise damaged("TIFF file")
    limits.check_pixels(page.imagelength, page.imagewidth)
    chunks = math.prod(page.chunked)
    if page.dtype is None or page.dtype.kind not in "biuf" or len(page.dataoffsets) < chunks:
        raise damaged("TIFF file")
    unpacked = chunks * math.prod(page.chunks) * page.dtype.itemsize
    limits.check_slice_bytes(max(unpacked, sum(page.databytecounts)))
    if getattr(page.compression, "name", "") not in _COMPRESSIONS or page.imagedepth > 1:
        raise BadInputError(
            "the TIFF file's compression or layout is unusual: save it uncompressed"
        )
    if page.compression == COMPRESSION.JPEG:
        for span in zip(page.dataoffsets, page.databytecounts, strict=False):
            *_, rows, columns, _ = JpegHeader.of(read_exactly(tiff.filehandle, *span))
            if rows * columns > math.prod(page.chunks):
                raise damaged("TIFF file")
