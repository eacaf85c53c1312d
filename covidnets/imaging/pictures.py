"""Reading PNG, JPEG, TIFF, BMP and WebP pictures."""

import ctypes
import io
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from covidnets.errors import BadInputError
from covidnets.imaging import limits
from covidnets.imaging.canvas import Grey
from covidnets.imaging.formats import Format
from covidnets.imaging.slices import Slice, Values, is_eight_bit, is_hounsfield, lung_window

_PLUGINS = {
    Format.PNG: "Png",
    Format.JPEG: "Jpeg",
    Format.TIFF: "Tiff",
    Format.BMP: "Bmp",
    Format.WEBP: "WebP",
}
_NEW_SUBFILE_TYPE, _THUMBNAIL = 254, 1
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
_MIN_CHROMA = 24

_AMBIGUOUS = (
    "the picture's values are ambiguous: deeper than 8 bits, yet neither full-range grey nor "
    "signed Hounsfield units; use the DICOM file, or save an 8-bit lung window"
)


def read_picture(data: bytes, kind: Format) -> Slice:
    picture = open_picture(io.BytesIO(data), kind)
    if kind is Format.TIFF:
        pages = list_pages(picture)
        limits.check_single(len(pages))
        picture.seek(pages[0])
    elif kind is Format.JPEG:
        # Each scan of a progressive file is one more pass over all pixels.
        if "progressive" in picture.info and data.count(b"\xff\xda") > limits.MAX_JPEG_SCANS:
            raise BadInputError(f"more than the limit of {limits.MAX_JPEG_SCANS} JPEG scans")
    elif getattr(picture, "is_animated", False):
        raise BadInputError("the picture is an animation: save each slice as a file of its own")
    if kind is Format.PNG:
        picture.verify()  # Decoding alone does not look at the checksums.
        picture = open_picture(io.BytesIO(data), kind)
    return _to_slice(picture)


def open_picture(stream: IO[bytes], kind: Format) -> Image.Image:
    # Left to itself, Pillow would import all of its plugins to find TIFF or WebP.
    import_module(f"PIL.{_PLUGINS[kind]}ImagePlugin")
    if kind is Format.TIFF:
        _silence_libtiff()
    factory, _ = Image.OPEN[kind.name]
    picture = factory(stream, "")
    limits.check_pixels(picture.height, picture.width)
    return picture


def list_pages(tiff: Image.Image) -> list[int]:
    """The pages of a TIFF file, without its thumbnails."""
    pages = []
    with suppress(EOFError):
        for page in range(limits.MAX_FRAMES + 1):
            tiff.seek(page)
            limits.check_frames(page + 1)
            limits.check_pixels(tiff.height, tiff.width)
            if not _tiff_tag(tiff, _NEW_SUBFILE_TYPE, 0) & _THUMBNAIL:
                pages.append(page)
    return pages or [0]


def load_upright(picture: Image.Image) -> Image.Image:
    """Decode the current page, with zero as black and its EXIF rotation applied."""
    # Pillow inverts only pages of up to 8 bits itself.
    inverted = picture.mode.startswith("I;16") and (
        _tiff_tag(picture, _PHOTOMETRIC, 1) == _WHITE_IS_ZERO
    )
    ImageOps.exif_transpose(picture, in_place=True)
    return Image.fromarray(~np.asarray(picture)) if inverted else picture


def _tiff_tag(picture: Image.Image, tag: int, default: int) -> int:
    return int(getattr(picture, "tag_v2", {}).get(tag, default))


@cache
def _silence_libtiff() -> None:
    """libtiff prints its errors straight to stderr, and Pillow has no switch for that."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)


def _to_slice(picture: Image.Image) -> Slice:
    # Of 16-bit colour, Pillow keeps the upper 8 bits.
    was_deep = any(";16" in str(tile.args) for tile in getattr(picture, "tile", ()))
    was_deep &= picture.format != "BMP"
    picture = load_upright(picture)
    if picture.mode.startswith(("I", "F")):
        return Slice(_deep_to_grey(np.asarray(picture)))
    grey = np.asarray(picture.convert("L"))
    if was_deep and not _fills_range(grey, 255):
        raise BadInputError(_AMBIGUOUS)
    return Slice(grey, colour=_colour_share(picture))


def _deep_to_grey(values: Values) -> Grey:
    if is_hounsfield(values):
        return lung_window(values)
    if is_eight_bit(values):
        white = 1 if values.dtype.kind == "f" and values.max() <= 1 else 255
    elif values.min() < 0 or values.max() > 65535:
        raise BadInputError(_AMBIGUOUS)
    elif not (values % 256).any():
        white = 255 * 256
    elif not (values % 257).any() or _fills_range(values, 65535):
        white = 65535
    else:
        raise BadInputError(_AMBIGUOUS)
    grey: Grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    return grey


def _fills_range(values: Values, white: int) -> bool:
    """Windowed pictures run from dark to bright. Hounsfield units plus an offset never do."""
    dark, bright = np.percentile(values[::4, ::4], (2, 98))
    return bool(bright - dark > white / 4 and bright > 0.6 * white)


def _colour_share(picture: Image.Image) -> float:
    if picture.mode in ("1", "L", "LA"):
        return 0.0
    sample = picture.resize((48, 48), Image.Resampling.NEAREST).convert("RGB")
    red, green, blue = np.asarray(sample, np.int16).transpose(2, 0, 1)
    return float(np.mean(np.maximum(abs(red - green), abs(blue - green)) > _MIN_CHROMA))
