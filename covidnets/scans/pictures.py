"""PNG, JPEG, BMP and WebP pictures."""

import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.WebPImagePlugin import WebPImageFile

from covidnets.errors import BadInputError
from covidnets.scans import limits
from covidnets.scans.codestreams import JpegHeader, decode_whole_jpeg, segments, without_metadata
from covidnets.scans.formats import Format
from covidnets.scans.frames import Frame
from covidnets.scans.guard import damaged
from covidnets.scans.slices import Values
from covidnets.scans.values import Levels, Scale, as_grey, find_scale, window_white

ORIENTATION = 0x0112
_MIN_CHROMA = 24
_MAX_CHUNKS = 100_000
_ANIMATION = "the picture is an animation: save each slice as a file of its own"


def for_server(data: bytes, kind: Format) -> Frame | bytes:
    """Only the pixels. Upright PNG and JPEG files, by far the commonest, stay compressed."""
    if kind in (Format.PNG, Format.JPEG):
        bare, orientation = _bare(data, kind)
        if orientation == 1:
            return bare
    return decode_picture(data, kind)


def decode_picture(data: bytes, kind: Format) -> Frame:
    if kind in (Format.BMP, Format.WEBP):
        # Image.open would import all of Pillow's plugins to find WebP, and apply its own limits.
        picture = (BmpImageFile if kind is Format.BMP else WebPImageFile)(io.BytesIO(data))
        limits.check_pixels(picture.height, picture.width)
        if getattr(picture, "is_animated", False):
            raise BadInputError(_ANIMATION)
        return as_frame(_array(picture), picture.getexif().get(ORIENTATION, 1))
    bare, orientation = _bare(data, kind)
    if kind is Format.PNG:
        import imagecodecs  # Pillow would fill in the rows that a stream lacks.

        return as_frame(imagecodecs.png_decode(bare), orientation)
    values = decode_whole_jpeg(
        bare, JpegHeader.of(bare), lambda stream: _array(JpegImageFile(io.BytesIO(stream)))
    )
    return as_frame(values, orientation)


def as_frame(values: Values, orientation: object) -> Frame:
    """From rows of grey or RGB values, with or without alpha, and their EXIF orientation."""
    if values.ndim == 3 and values.shape[2] < 3:
        values = values[..., 0]
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    values = values[:: -1 if orientation in (3, 4, 7, 8) else 1]
    values = values[:, :: -1 if orientation in (2, 3, 6, 7) else 1]
    if values.dtype != np.uint8:
        plain = values if values.ndim == 2 else values[..., 1]
        white = window_white([plain])
        if white is None and (scale := find_scale([plain], Scale())):
            return Frame.of(scale.window(plain))
        if white is None:
            raise Levels.of(Scale().sample([plain])).refusal("Hounsfield units or a lung window")
        values = as_grey(values, white)
    if values.ndim == 2:
        return Frame.of(values)
    picture = Image.fromarray(values[..., :4])
    sample = np.asarray(picture.resize((48, 48), Image.Resampling.NEAREST), np.int16)
    chroma = np.abs(sample[..., [0, 2]] - sample[..., [1]]).max(axis=2)
    return Frame.of(np.asarray(picture.convert("L")), colour=float(np.mean(chroma > _MIN_CHROMA)))


def _array(picture: Image.Image) -> Values:
    return np.asarray(picture if picture.mode in ("L", "RGB") else picture.convert("RGB"))


def _bare(data: bytes, kind: Format) -> tuple[bytes, object]:
    """A PNG or JPEG file without its metadata, and the orientation which that stated."""
    if kind is Format.PNG:
        chunks = list(_png_chunks(data))
        if any(name == b"acTL" for name, _ in chunks):
            raise BadInputError(_ANIMATION)
        kept = (chunk for name, chunk in chunks if name in (b"IHDR", b"PLTE", b"IDAT", b"IEND"))
        bare = b"".join([data[:8], *kept])
        columns, rows = struct.unpack_from(">II", bare, 16)
        exifs = [bytes(chunk[8:-4]) for name, chunk in chunks if name == b"eXIf"]
    else:
        bare = without_metadata(data, is_file=True)
        *_, rows, columns, _ = JpegHeader.of(bare)
        # Each scan of a progressive file is one more pass over all pixels.
        if bare.count(b"\xff\xda") > limits.MAX_JPEG_SCANS:
            raise BadInputError(f"more than the limit of {limits.MAX_JPEG_SCANS} JPEG scans")
        exifs = [
            data[at + 4 : end] for _, at, end in segments(data) if data.startswith(b"Exif", at + 4)
        ]
    limits.check_pixels(rows, columns)
    if not exifs:
        return bare, 1
    exif = Image.Exif()
    exif.load(exifs[0])
    return bare, exif.get(ORIENTATION, 1)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    at = 8
    for _ in range(_MAX_CHUNKS):
        length, name = struct.unpack_from(">I4s", data, at)
        yield name, memoryview(data)[at : (at := at + length + 12)]
        if name == b"IEND":
            return
    raise damaged("PNG file")
