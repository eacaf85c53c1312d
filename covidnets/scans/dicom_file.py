"""Stepping through a DICOM file with pydicom, which by itself would load every frame at once."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, BinaryIO, cast

from pydicom.encaps import parse_fragments
from pydicom.filereader import data_element_generator, read_sequence_item

from covidnets.errors import BadInputError
from covidnets.scans import limits
from covidnets.scans.codestreams import FRAME_STARTS
from covidnets.scans.dicom_attributes import MAX_VALUE_BYTES, Attributes
from covidnets.scans.guard import Metered, damaged
from covidnets.scans.streams import read_exactly

PER_FRAME_GROUPS = 0x52009230
PIXEL_DATA = 0x7FE00010
UNDEFINED_LENGTH = 0xFFFFFFFF

Span = tuple[int, int]  # offset and length

_TOO_LARGE = "the DICOM header is damaged, or past the limit on its size"
_MAX_FRAGMENTS = 50 * limits.MAX_FRAMES


class Cursor:
    """A place in a DICOM file. Files misstate or omit their encoding, so it looks for itself."""

    def __init__(self, stream: IO[bytes], wanted: list[int]) -> None:
        self._stream, self._wanted = stream, wanted
        start = stream.tell()
        head = stream.read(6)
        stream.seek(start)
        self.is_implicit = not (head[4:].isalpha() and head[4:].isupper())
        self.is_little = head[:2] == b"\0\0" or head[:1] != b"\0"
        self.tag: int | None = None  # of the element that it stopped at
        self.length, self.value_offset = 0, 0

    def read_before(self, stop: int, into: Attributes) -> None:
        end = self._stream.tell() + limits.MAX_HEADER_BYTES
        self.tag = None

        def is_reached(tag: int, _vr: str | None, length: int) -> bool:
            if int(tag) >= stop:
                self.tag, self.length, self.value_offset = int(tag), length, self._stream.tell()
            elif length != UNDEFINED_LENGTH and length > 255 and self._stream.tell() + length > end:
                raise BadInputError(_TOO_LARGE)
            return self.tag is not None

        with _metered(self._stream, limits.MAX_HEADER_READS) as stream:
            encoding = self.is_implicit, self.is_little
            into.add(
                data_element_generator(
                    stream, *encoding, is_reached, MAX_VALUE_BYTES, specific_tags=self._wanted
                )
            )

    def items(self) -> Iterator[Attributes]:
        """The items of the sequence here. At once, those of 3,000 frames would fill 300 MB."""
        end = self._stream.seek(self.value_offset) + self.length
        while self._stream.tell() < end:
            with _metered(self._stream, limits.MAX_HEADER_READS // 10) as stream:
                item = read_sequence_item(stream, self.is_implicit, self.is_little, "latin_1")
            if item is None:
                return
            if self._stream.tell() - self.value_offset > 8 * limits.MAX_HEADER_BYTES:
                raise BadInputError(_TOO_LARGE)
            yield Attributes().add(item.values())


@contextmanager
def _metered(stream: IO[bytes], max_reads: int) -> Iterator[BinaryIO]:
    meter = Metered(stream, limits.MAX_HEADER_BYTES, max_reads, _TOO_LARGE)
    try:
        yield cast(BinaryIO, meter)
    finally:
        meter.check()  # pydicom replaces some of the exceptions that pass through it.


def native_frames(stream: IO[bytes], pixels: Span, size: int, count: int) -> list[list[Span]]:
    start, length = pixels
    spare = length - size * count
    # Many spare bytes that are not padding mean that the header hides rows, columns or frames.
    if spare < 0 or (
        spare > max(256, size // 50)
        and read_exactly(stream, start + size * count, min(spare, size)).strip(b"\0\xff ")
    ):
        raise BadInputError("the DICOM pixel data does not match the size in its header")
    return [[(start + index * size, size)] for index in range(count)]


def compressed_frames(stream: IO[bytes], start: int, count: int) -> list[list[Span]]:
    """Offset tables are optional and often wrong, so find frames by how codestreams start."""
    stream.seek(start)
    with _metered(stream, 2 * min(_MAX_FRAGMENTS, count * limits.MAX_FRAMES)) as metered:
        offsets = parse_fragments(cast(io.BytesIO, metered))[1][1:]  # The first is the table.
    frames: list[list[Span]] = []
    for offset in offsets:
        stream.seek(offset + 4)
        head = stream.read(12)
        if head[4:].startswith(FRAME_STARTS) or not frames or len(offsets) == count:
            frames.append([])
        frames[-1].append((offset + 8, int.from_bytes(head[:4], "little")))
    if len(frames) > count:
        raise damaged("DICOM pixel data")
    return frames
