"""Splitting multi-page TIFF files into single pages."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager


from covidnets.client.containers import File, Shelf, open_seekable
from covidnets.imaging.formats import Format
from covidnets.imaging.pictures import list_pages, load_upright, open_picture


def count_slices(file: File, shelf: Shelf) -> int | None:
    """How many slices to split the file into, or None to send it whole."""
    with open_seekable(file, shelf) as stream:
        count = len(list_pages(open_picture(stream, Format.TIFF)))
    return count if count > 1 else None


@contextmanager
def open_slices(file: File, shelf: Shelf) -> Iterator[Callable[[int], bytes]]:
    with open_seekable(file, shelf) as stream:
        tiff = open_picture(stream, Format.TIFF)
        pages = list_pages(tiff)

        def read(index: int) -> bytes:
            tiff.seek(pages[index])
            # A copy drops the page's tags, which may name the patient.
            page = load_upright(tiff).copy()
            page.info.clear()
            encoded = io.BytesIO()
            page.save(encoded, "TIFF")
            return encoded.getvalue()

        yield read
