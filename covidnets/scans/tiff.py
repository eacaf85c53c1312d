"""What TIFF needs beyond Pillow: bounded, complete lists of pages, and a quiet decoder."""

import ctypes
import struct
from contextlib import suppress
from functools import cache
from typing import IO

from PIL import _imaging
from PIL.TiffImagePlugin import TiffImageFile

from covidnets.errors import BadInputError
from covidnets.scans import limits
from covidnets.scans.guard import damaged, read_exactly

_NEW_SUBFILE_TYPE, _THUMBNAIL = 254, 1
_BYTE_TYPES = (1, 2, 7)
_MAX_TAGS = 1000
_MAX_NUMBERS = 200_000  # in the tags of one page, such as where its strips lie


def open_tiff(stream: IO[bytes]) -> tuple[TiffImageFile, list[int]]:
    """The file, at its first page, and the numbers of the pages that are not thumbnails."""
    _silence_libtiff()
    count = _count_pages(stream)
    stream.seek(0)
    tiff = TiffImageFile(stream)
    pages = []
    for page in range(count):
        tiff.seek(page)
        limits.check_pixels(tiff.height, tiff.width)
        if not tiff.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & _THUMBNAIL:
            pages.append(page)
    pages = pages or [0]
    tiff.seek(pages[0])
    return tiff, pages


def _count_pages(stream: IO[bytes]) -> int:
    """Pillow loads tags of any size, and takes a chain of pages that breaks off for complete."""
    head = read_exactly(stream, 0, 8)
    order = "<" if head.startswith(b"II") else ">"
    is_big = b"+" in head[2:4]
    layouts = ("Q", "Q", "HHQ8x") if is_big else ("I", "H", "HHI4x")
    pointer, counter, tag = (struct.Struct(order + layout) for layout in layouts)

    def number(layout: struct.Struct, offset: int) -> int:
        return int(layout.unpack(read_exactly(stream, offset, layout.size))[0])

    seen: set[int] = set()
    at = number(pointer, pointer.size)
    while at:
        if at in seen or (count := number(counter, at)) > _MAX_TAGS:
            raise damaged("TIFF file")
        seen.add(at)
        limits.check_frames(len(seen))
        table = read_exactly(stream, at + counter.size, count * tag.size)
        lengths = [(kind in _BYTE_TYPES, length) for _, kind, length in tag.iter_unpack(table)]
        numbers = sum(length for is_bytes, length in lengths if not is_bytes)
        if numbers > _MAX_NUMBERS or sum(length for _, length in lengths) > limits.MAX_HEADER_BYTES:
            raise BadInputError("the TIFF header is damaged, or past the limit on its size")
        at = number(pointer, at + counter.size + len(table))
    return len(seen)


@cache
def _silence_libtiff() -> None:
    """libtiff prints its errors straight to stderr, and Pillow has no switch for that."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)
