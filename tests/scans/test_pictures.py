import numpy as np
import pytest
from PIL import Image

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from tests.samples import picture_bytes, small_chest, tiff_bytes, zip_bytes

GREY = lung_window(small_chest())
DEEP = GREY.astype(np.uint16)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "WEBP"])
def test_lossless_pictures_give_the_same_grey(format, mode):
    if (format, mode) == ("BMP", "LA"):
        mode = "L"  # BMP has no grey with alpha.
    read = read_slice(picture_bytes(Image.fromarray(GREY).convert(mode), format, lossless=True))
    np.testing.assert_array_equal(read.grey, GREY)
    assert (read.series, read.position, read.colour) == (None, None, 0)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg(mode, progressive):
    picture = Image.fromarray(GREY).convert(mode)
    read = read_slice(picture_bytes(picture, "JPEG", quality=98, progressive=progressive))
    assert np.abs(read.grey.astype(int) - GREY).mean() < 1.5


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, GREY[:, ::-1]), (3, GREY[::-1, ::-1]), (5, GREY.T), (6, np.rot90(GREY))],
)
def test_exif_rotation_is_applied(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = picture_bytes(stored, format, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_slice(data).grey, GREY)


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (DEEP * 257, "PNG"),
        (DEEP * 256, "PNG"),
        (DEEP, "PNG"),
        (DEEP * 257 - 40, "PNG"),
        ((DEEP * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
        (small_chest().astype(np.int32), "TIFF"),
        (small_chest().astype(np.float32), "TIFF"),
    ],
)
def test_deep_pictures_with_one_meaning(values, format):
    np.testing.assert_array_equal(read_slice(picture_bytes(values, format)).grey, GREY)


def test_deep_tiff_in_which_zero_is_white():
    data = picture_bytes(~(DEEP * 257), "TIFF", tiffinfo={262: 0})
    np.testing.assert_array_equal(read_slice(data).grey, GREY)


@pytest.mark.parametrize("offset", [1024, 2048, 32768])
def test_hounsfield_units_with_a_usual_offset(offset):
    values = (small_chest().astype(int) + offset).astype(np.uint16)
    np.testing.assert_array_equal(read_slice(picture_bytes(values)).grey, GREY)
    with pytest.raises(BadInputError, match="ambiguous"):
        read_slice(picture_bytes(values + 500))


def test_colour_is_noticed_before_it_is_lost():
    assert read_slice(picture_bytes(np.dstack([GREY, GREY // 2, GREY // 2]))).colour > 0.9


def test_a_thumbnail_page_is_not_a_slice():
    thumbnail = Image.fromarray(GREY[::4, ::4])
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    data = picture_bytes(GREY, "TIFF", save_all=True, append_images=[thumbnail])
    np.testing.assert_array_equal(read_slice(data).grey, GREY)


def test_png_with_a_wrong_checksum():
    data = bytearray(picture_bytes(GREY))
    data[-13] ^= 1
    with pytest.raises(BadInputError, match="damaged"):
        read_slice(bytes(data))


@pytest.mark.parametrize(
    ("data", "refusal", "reason"),
    [
        (b"", BadInputError, "empty"),
        (b"BMI and other notes about the patient", SkippedError, "not a DICOM"),
        (tiff_bytes([GREY, GREY]), BadInputError, "split it first"),
        (zip_bytes({"a": b"b"}), BadInputError, "split it first"),
        (
            picture_bytes(GREY, save_all=True, append_images=[Image.fromarray(~GREY)]),
            BadInputError,
            "animation",
        ),
    ],
    ids=["empty", "text", "pages", "zip", "animation"],
)
def test_refusals(data, refusal, reason):
    with pytest.raises(refusal, match=reason):
        read_slice(data)


def test_published_files_equal_their_grey_copies(real_data):
    paths = sorted((real_data / "as-published").glob("*/*/*"))
    assert paths
    for path in paths:
        with Image.open(path) as picture:
            np.testing.assert_array_equal(read_slice(path.read_bytes()).grey, picture.convert("L"))
