"""JPEG, JPEG-LS, JPEG 2000 and RLE data.

Decoders trust the size that a codestream states, and invent whatever is missing at its end.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from covidnets.scans.guard import damaged
from covidnets.scans.slices import Values

JPEG_START, JPEG_2000_START = b"\xff\xd8\xff", b"\xff\x4f\xff\x51"
_JP2_START = b"\0\0\0\x0cjP"
FRAME_STARTS = (JPEG_START, JPEG_2000_START, _JP2_START, b"\2\0\0\0\x40\0\0\0")  # The last is RLE.
_END = b"\xff\xd9"
_PROGRESSIVE, _LOSSLESS, _JPEG_LS = 0xC2, 0xC3, 0xF7
_START_OF_FRAME = (0xC0, 0xC1, _PROGRESSIVE, _LOSSLESS, 0xC9, _JPEG_LS)
_HUFFMAN_TABLE, _START_OF_SCAN, _START_OF_TILE = 0xC4, 0xDA, 0x90
# Comments and application data, but for Adobe's, which says how colours are coded.
_METADATA = (0x64, 0xFE, *range(0xE0, 0xEE), 0xEF)
_MAX_MARKERS = 5000
# What a failing disk or an unfinished download leaves. Coded anatomy never looks so.
_WIPED = bytes(1024)


class JpegHeader(NamedTuple):
    kind: int
    at: int
    bits: int
    rows: int
    columns: int
    components: int

    @classmethod
    def of(cls, stream: bytes) -> "JpegHeader":
        for marker, start, _ in segments(stream):
            if marker in _START_OF_FRAME:
                return cls(marker, start, *struct.unpack_from(">BHHB", stream, start + 4))
        raise damaged("pixel data")


def segments(stream: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the coded pixels."""
    at = 2
    for _ in range(_MAX_MARKERS):
        prefix, marker, length = struct.unpack_from(">BBH", stream, at)
        if prefix != 0xFF or marker == 0xFF:  # Some writers leave spare bytes between segments.
            at += 1
        elif marker in (_START_OF_SCAN, _START_OF_TILE):
            return
        else:
            yield marker, at, (at := at + 2 + length)
    raise damaged("pixel data")


def without_metadata(stream: bytes, is_file: bool = False) -> bytes:
    """A codestream without the text, thumbnails and padding in and around it. RLE has none."""
    if stream.startswith(_JP2_START):
        stream = stream[max(0, stream.find(JPEG_2000_START)) :]
    if not stream.startswith((JPEG_START, JPEG_2000_START)):
        return stream
    found = list(segments(stream))
    body = found[-1][2] if found else 2
    # A file of its own must end properly, and may hold a second picture after that.
    end = (stream.find if is_file else stream.rfind)(_END, body)
    if end < 0 and is_file:
        raise damaged("pixel data")
    coded = memoryview(stream)[body:end] if end > 0 else stream[body:].rstrip(b"\0")
    kept = [stream[start:stop] for marker, start, stop in found if marker not in _METADATA]
    return b"".join([stream[:2], *kept, coded, _END])


def decompress(stream: bytes, shape: tuple[int, int], word: np.dtype[Any]) -> Values:
    import imagecodecs

    if stream.startswith(JPEG_2000_START):
        _check_jpeg_2000(stream, shape)
        return np.asarray(imagecodecs.jpeg2k_decode(stream))
    if not stream.startswith(JPEG_START):
        room = math.prod(shape) * word.itemsize
        data = imagecodecs.dicomrle_decode(stream, word, out=room)
        return np.frombuffer(data, word, len(data) // word.itemsize)
    header = JpegHeader.of(stream)
    # DICOM has retired progressive JPEG, whose cost has no bound.
    if header[3:] != (*shape, 1) or header.kind == _PROGRESSIVE:
        raise damaged("pixel data")
    if header.kind == _JPEG_LS:
        return np.asarray(imagecodecs.jpegls_decode(stream))
    return decode_whole_jpeg(stream, header, imagecodecs.jpeg8_decode)


def decode_whole_jpeg(
    stream: bytes, header: JpegHeader, decode: Callable[[bytes], Values]
) -> Values:
    """Once libjpeg has run out of data, it fills each further block or row with middle grey."""
    if header.kind == _LOSSLESS and header.rows < 0xFFFE:
        if _WIPED in stream and not _zeros_are_pixels(stream, header, decode):
            # Padding can go without loss. What was wiped at the end is then found missing.
            stream = stream[:-2].rstrip(b"\0") + bytes(2) + _END
            if _WIPED in stream:
                raise damaged("pixel data")
        # So a row that we add is grey only if the data ended before the last true row did.
        stream = _taller(stream, header, 1)
    values = decode(stream)
    is_grey = (values[-1, -1] == 1 << header.bits - 1).all()
    if is_grey or header.kind == _PROGRESSIVE or header.components > 3:
        # A true grey stays as it is when more data follows.
        longer = decode(stream[:-2] + b"\xa5\x5a\xc3" * 8 + _END)
        if not np.array_equal(values[: header.rows], longer[: header.rows]):
            raise damaged("pixel data")
    return values[: header.rows]


def _zeros_are_pixels(stream: bytes, header: JpegHeader, decode: Callable[[bytes], Values]) -> bool:
    """A flat area may be coded as zeros. Wiped data then fills the rows early, with some left."""
    tables = (start for marker, start, _ in segments(stream) if marker == _HUFFMAN_TABLE)
    if all(stream[start + 21] for start in tables):  # The difference that a code of zeros means.
        return False
    return bool((decode(_taller(stream, header, 2))[-1, -1] == 1 << header.bits - 1).all())


def _taller(stream: bytes, header: JpegHeader, rows: int) -> bytes:
    at = header.at + 5
    return b"".join([stream[:at], (header.rows + rows).to_bytes(2), memoryview(stream)[at + 2 :]])


def _check_jpeg_2000(stream: bytes, shape: tuple[int, int]) -> None:
    right, bottom, left, top, *tile, components = struct.unpack_from(">8IH", stream, 8)
    width, height, tile_left, tile_top = tile
    if (bottom - top, right - left, components) != (*shape, 1) or not width or not height:
        raise damaged("pixel data")
    if _WIPED in stream:
        raise damaged("pixel data")
    tiles = math.ceil((right - tile_left) / width) * math.ceil((bottom - tile_top) / height)
    if tiles > 1 and len(set(re.findall(rb"(?s)\xff\x90\0\x0a(..)", stream))) < tiles:
        raise damaged("pixel data")
