"""Reading PNG, JPEG, TIFF, BMP and WebP pictures."""

import io
from importlib import import_module

import numpy as np
from PIL import Image, ImageOps

from covidnets.errors import BadInputError
from covidnets.imaging.canvas import Grey
from covidnets.scans import limits
from covidnets.scans.formats import Format
from covidnets.scans.slices import Slice, Values, is_eight_bit, is_hounsfield, lung_window

_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
_MIN_CHROMA = 24

_AMBIGUOUS = (
    "the picture's values are ambiguous: deeper than 8 bits, yet neither full-range grey nor "
    "signed Hounsfield units; use the DICOM file, or save an 8-bit lung window"
)


def read_picture(data: bytes, kind: Format) -> Slice:
    if kind is Format.TIFF:
        from covidnets.scans.tiff import open_tiff

        tiff, pages = open_tiff(io.BytesIO(data))
        limits.check_single(len(pages))
        return _to_slice(tiff)
    picture = _open(data, kind)
    if kind is Format.JPEG:
        # Each scan of a progressive file is one more pass over all pixels.
        if "progressive" in picture.info and data.count(b"\xff\xda") > limits.MAX_JPEG_SCANS:
            raise BadInputError(f"more than the limit of {limits.MAX_JPEG_SCANS} JPEG scans")
    elif getattr(picture, "is_animated", False):
        raise BadInputError("the picture is an animation: save each slice as a file of its own")
    if kind is Format.PNG:
        picture.verify()  # Decoding alone does not look at the checksums.
        picture = _open(data, kind)
    return _to_slice(picture)


def _load_upright(picture: Image.Image) -> Image.Image:
    """Decode a picture, with zero as black and its EXIF rotation applied."""
    # Pillow inverts only TIFF pages of up to 8 bits itself.
    photometric = getattr(picture, "tag_v2", {}).get(_PHOTOMETRIC)
    inverted = picture.mode.startswith("I;16") and photometric == _WHITE_IS_ZERO
    ImageOps.exif_transpose(picture, in_place=True)
    return Image.fromarray(~np.asarray(picture)) if inverted else picture


def _open(data: bytes, kind: Format) -> Image.Image:
    # Image.open would import all of Pillow's plugins to find WebP, and apply limits of its own.
    import_module(f"PIL.{kind.value if kind is Format.WEBP else kind.name.title()}ImagePlugin")
    factory, _ = Image.OPEN[kind.name]
    picture = factory(io.BytesIO(data), "")
    limits.check_pixels(picture.height, picture.width)
    return picture


def _to_slice(picture: Image.Image) -> Slice:
    # Of 16-bit colour, Pillow keeps the upper 8 bits.
    was_deep = any(";16" in str(tile.args) for tile in getattr(picture, "tile", ()))
    was_deep &= picture.format != "BMP"
    picture = _load_upright(picture)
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
