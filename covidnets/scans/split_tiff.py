"""Splitting multi-page TIFF files into single pages, without decoding them.

Asked for one compressed page, libtiff would walk through all the pages and keep them mapped.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import IO

from PIL.TiffImagePlugin import (
    STRIPBYTECOUNTS,
    STRIPOFFSETS,
    TILEBYTECOUNTS,
    TILEOFFSETS,
    ImageFileDirectory_v2,
)
from PIL.TiffTags import LONG

from covidnets.scans import limits
from covidnets.scans.containers import File, Shelf, open_seekable
from covidnets.scans.guard import read_exactly
from covidnets.scans.tiff import open_tiff

# Size, sample format, compression, orientation and colour. Other tags may name the patient.
_PIXEL_TAGS = (
    *(256, 257, 258, 259, 262, 266, 274, 277, 278, 284, 292, 293, 317, 320, 322, 323),
    *(338, 339, 347, 529, 530, 531, 532),
)
_STARTS = {b"II": b"II*\0\x08\0\0\0", b"MM": b"MM\0*\0\0\0\x08"}


def count_slices(file: File, shelf: Shelf) -> int | None:
    """How many slices to split the file into, or None to send it whole."""
    with open_seekable(file, shelf) as stream:
        _, pages = open_tiff(stream)
    return len(pages) if len(pages) > 1 else None


@contextmanager
def open_slices(file: File, shelf: Shelf) -> Iterator[Callable[[int], bytes]]:
    with open_seekable(file, shelf) as stream:
        tiff, pages = open_tiff(stream)

        def read(index: int) -> bytes:
            tiff.seek(pages[index])
            return _page(stream, tiff.tag_v2)

        yield read


def _page(stream: IO[bytes], tags: ImageFileDirectory_v2) -> bytes:
    tiled = TILEOFFSETS in tags
    offsets, sizes = (TILEOFFSETS, TILEBYTECOUNTS) if tiled else (STRIPOFFSETS, STRIPBYTECOUNTS)
    limits.check_slice_bytes(sum(tags[sizes]))
    blocks = [read_exactly(stream, *span) for span in zip(tags[offsets], tags[sizes], strict=True)]

    start = _STARTS[tags.prefix]
    page = ImageFileDirectory_v2(start)
    page.tagtype.update({offsets: LONG, sizes: LONG})
    page.update({tag: tags[tag] for tag in (*_PIXEL_TAGS, sizes) if tag in tags})
    page[offsets] = tuple(accumulate(tags[sizes][:-1], initial=0))
    if tiled:  # Pillow moves strips behind the directory itself, but not tiles.
        end = len(start + page.tobytes(len(start)))
        page[offsets] = tuple(end + offset for offset in page[offsets])
    return b"".join([start, page.tobytes(len(start)), *blocks])
