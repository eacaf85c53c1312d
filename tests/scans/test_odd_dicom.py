"""Files that bend the standard, or whose values are not what they claim."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate, get_frame

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans.codestreams import decompress
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from covidnets.scans.sources import sources_in
from tests import samples as scans

HU = scans.small_chest().astype(int)
HU[40:42, 60:62] = 2500  # Metal uses the top bit of 12.
GREY = lung_window(HU)
UNSIGNED = (HU + 1024).astype(np.uint16)
ROWS, COLUMNS = np.ogrid[-1 : 1 : HU.shape[0] * 1j, -1 : 1 : HU.shape[1] * 1j]
END = b"\xff\xd9"
CODECS = ["jpeg-lossless", "jpeg-ls", "jpeg-2000"]


def read(data):
    """The slice, which must be the same through the client as straight at the server."""
    data = data if isinstance(data, bytes) else scans.dicom_bytes(data)
    (source,) = sources_in("x", data)
    found = read_slice(source.read())
    np.testing.assert_array_equal(found.grey, read_slice(data).grey)
    return found


def recoded(name, change):
    dataset = scans.ct_dataset(HU, syntax=scans.LOSSLESS_SYNTAXES[name])
    frame = get_frame(dataset.PixelData, 0)
    dataset.PixelData = encapsulate([change(frame[: frame.rindex(END)])])
    return dataset


@pytest.mark.parametrize("missing", [3, 40, 400, 5000])
@pytest.mark.parametrize("name", CODECS)
def test_a_codestream_that_ends_early_with_its_end_marker(name, missing):
    with pytest.raises(BadInputError, match="damaged"):
        read(recoded(name, lambda frame: frame[:-missing].rstrip(b"\xff") + END))


@pytest.mark.parametrize("tail", [END + bytes(64), END + b"\xff" * 999, END + b"spare" * 50, b""])
@pytest.mark.parametrize("name", CODECS)
def test_what_follows_a_whole_codestream_is_ignored(name, tail):
    np.testing.assert_array_equal(read(recoded(name, lambda frame: frame + tail)).grey, GREY)


@pytest.mark.parametrize("wiped", [np.s_[-1500:], np.s_[3000:5000]], ids=["end", "middle"])
@pytest.mark.parametrize("name", CODECS)
def test_a_codestream_with_a_stretch_wiped(name, wiped):
    def wipe(frame):
        data = bytearray(frame)
        data[wiped] = bytes(len(data[wiped]))
        return bytes(data) + END

    with pytest.raises(BadInputError, match="damaged"):
        read(recoded(name, wipe))


def test_flat_areas_that_are_coded_as_zeros_are_told_from_wiped_data():
    flat = np.pad(UNSIGNED, ((200, 200), (0, 0)))
    frame = imagecodecs.jpeg8_encode(flat, lossless=True, bitspersample=12)
    assert bytes(2000) in frame
    np.testing.assert_array_equal(decompress(frame, flat.shape, flat.dtype), flat)
    at = len(frame) // 2
    with pytest.raises(BadInputError, match="damaged"):
        decompress(frame[:at] + bytes(2000) + frame[at + 2000 :], flat.shape, flat.dtype)


def test_zeros_before_the_end_marker_are_only_padding():
    padded = recoded("jpeg-lossless", lambda frame: frame + bytes(4096) + END)
    np.testing.assert_array_equal(read(padded).grey, GREY)


def test_lossy_jpeg_is_read_only_when_whole():
    frame = imagecodecs.jpeg8_encode(UNSIGNED, level=100, bitspersample=12)
    dataset = scans.ct_dataset(HU, syntax=uid.JPEGLosslessSV1, BitsStored=12)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    dataset.PixelData = encapsulate([frame])
    assert np.abs(read(dataset).grey.astype(int) - GREY).max() <= 1
    dataset.PixelData = encapsulate([frame[:-900] + END])
    with pytest.raises(BadInputError, match="damaged"):
        read(dataset)


def test_jpeg_2000_without_its_last_tile():
    tiled = scans.picture_bytes(UNSIGNED, "JPEG2000", no_jp2=True, tile_size=(64, 64))
    expected = lung_window(imagecodecs.jpeg2k_decode(tiled), 1, -1024)
    np.testing.assert_array_equal(read(recoded("jpeg-2000", lambda _: tiled)).grey, expected)
    with pytest.raises(BadInputError, match="damaged"):
        read(recoded("jpeg-2000", lambda _: tiled[: tiled.rindex(b"\xff\x90")] + END))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_jpeg_picture_that_ends_early(progressive, channels):
    pixels = np.dstack([GREY] * channels).squeeze()
    data = scans.picture_bytes(pixels, "JPEG", progressive=progressive)
    with pytest.raises(BadInputError, match="damaged"):
        read(data[: len(data) * 4 // 5] + END)
    assert (
        read(scans.picture_bytes(pixels * 0 + 128, "JPEG", progressive=progressive)).grey == 128
    ).all()


def test_a_png_picture_whose_rows_end_early():
    short = scans.picture_bytes(GREY[:-9])
    header = b"IHDR" + struct.pack(">II", *GREY.shape[::-1]) + short[24:29]
    with pytest.raises(BadInputError, match="damaged"):
        read(short[:12] + header + struct.pack(">I", zlib.crc32(header)) + short[33:])


@pytest.mark.parametrize("spare", [bytes(2), bytes(1024), bytes(50_000), b"junk" * 100], ids=len)
def test_spare_bytes_after_the_pixels(spare):
    dataset = scans.ct_dataset(HU)
    dataset.PixelData += spare
    np.testing.assert_array_equal(read(scans.dicom_bytes(dataset) + spare).grey, GREY)


@pytest.mark.parametrize(
    ("keyword", "vr", "value"),
    [
        ("PixelSpacing", "DS", b"0,7\\0,7 "),
        ("PixelSpacing", "DS", b"0.7,0.7\0"),
        ("PixelSpacing", "DS", b"0.7 0.7 "),
        ("PixelSpacing", "DS", b".7"),
        ("PixelSpacing", "FD", struct.pack("<2d", 0.7, 0.7)),
        ("ImagePositionPatient", "DS", b"-1,5\\ +2\\1,25E+1"),
        ("ImagePositionPatient", "UN", b"0\\0\\1.25D1\\ "),
        ("ImageOrientationPatient", "DS", b"1,0,0,0,1,0 "),
        ("RescaleIntercept", "DS", b"-1024,00"),
        ("RescaleIntercept", "DS", b"-1,024"),
        ("RescaleSlope", "DS", b"1\\1 "),
        ("RescaleSlope", "DS", b"  "),
        ("NumberOfFrames", "IS", b"1.0 "),
        ("SliceThickness", "DS", b"none"),
        ("InstanceNumber", "IS", b"NaN "),
    ],
)
def test_spellings_of_numbers(keyword, vr, value):
    dataset, tag = scans.ct_dataset(HU, 12.5), pydicom.tag.Tag(keyword)
    dataset = pydicom.dcmread(io.BytesIO(scans.dicom_bytes(dataset)))
    dataset[tag] = RawDataElement(tag, vr, len(value), value, 0, False, True)
    found = read(dataset)
    np.testing.assert_array_equal(found.grey, GREY)
    assert (found.position, found.spacing) == (12.5, 0.7)


@pytest.mark.parametrize("name", ["implicit", "explicit", "big-endian", "deflate", "rle"])
@pytest.mark.parametrize("missing", ["preamble", "prefix", "meta information"])
def test_a_file_without_its_start(name, missing):
    data = scans.dicom_bytes(scans.ct_dataset(HU, syntax=scans.LOSSLESS_SYNTAXES[name]))
    after_meta = 144 + struct.unpack_from("<I", data, 140)[0]
    start = {"preamble": 128, "prefix": 132}.get(missing, 132 if name == "deflate" else after_meta)
    np.testing.assert_array_equal(read(data[start:]).grey, GREY)


def stored_as(values, word, intercept, **attributes):
    return scans.ct_dataset(
        HU, stored=values.astype(word), RescaleIntercept=intercept, **attributes
    )


@pytest.mark.parametrize(
    "dataset",
    [
        pytest.param(stored_as(HU + 1024, "u2", 0), id="intercept lost"),
        pytest.param(stored_as(HU + 1024, "u2", None), id="intercept absent"),
        pytest.param(stored_as(HU + 1000, "i2", 0), id="intercept of 1000 lost"),
        pytest.param(stored_as(HU, "i2", -1024), id="intercept applied already"),
        pytest.param(stored_as(HU + 1024, "u2", -2048), id="intercept doubled"),
        pytest.param(stored_as(HU + 1024, "u2", 1024), id="intercept negated"),
        pytest.param(stored_as(HU + 1024, "u2", -1024, RescaleSlope=-1), id="slope negated"),
        pytest.param(stored_as(HU + 1024, "u2", -1024, RescaleSlope=0.5), id="slope wrong"),
        pytest.param(stored_as(-HU, "i2", 0), id="values negated"),
        pytest.param(stored_as(HU, "u2", 0), id="signed as unsigned"),
        pytest.param(stored_as(HU & 4095, "u2", 0, BitsStored=12), id="12 bits as unsigned"),
        pytest.param(stored_as(HU + 1000 & 4095, "u2", 0, BitsStored=12), id="both"),
        pytest.param(stored_as(HU + 1000, "u2", -1000), id="only noise wraps"),
        pytest.param(stored_as(HU + 1024, "i2", -1024, BitsStored=12), id="only metal wraps"),
        pytest.param(stored_as(HU + 32768, "i2", -32768), id="unsigned as signed"),
    ],
)
def test_values_with_one_reading(dataset):
    np.testing.assert_array_equal(read(dataset).grey, GREY)


@pytest.mark.parametrize(
    "dataset",
    [
        stored_as(HU + 1500, "u2", -1024),
        stored_as(HU - 400, "i2", 0),
        stored_as(HU * 3 + 3072, "u2", -1024),
        stored_as((HU + 1024) / np.ptp(HU) * 255, "u1", 0),
        stored_as((HU + 1024) / np.ptp(HU) * 255, "u2", -1024),
        stored_as((HU + 1024) / np.ptp(HU) * 65535, "u2", -1024),
    ],
)
def test_values_without_a_reading_are_named(dataset):
    with pytest.raises(BadInputError, match=r"air seems to lie at .*\d and soft tissue at .*\d"):
        read(dataset)


@pytest.mark.parametrize("value", [-32768, -2000, -500, 0, 40, 3071, 32767])
@pytest.mark.parametrize("word", ["i2", "u2"])
@pytest.mark.parametrize(
    "outside", [ROWS**2 + COLUMNS**2 > 1.5, (ROWS < -0.96) & (COLUMNS < 2)], ids=["circle", "rows"]
)
def test_undeclared_padding(outside, word, value):
    grey = read(stored_as(np.where(outside, value, HU), word, 0)).grey
    np.testing.assert_array_equal(grey, lung_window(np.where(outside, -1024, HU)))


@pytest.mark.parametrize(
    "part",
    [np.s_[:60, :60], np.s_[400:, 100:400], np.s_[170:240, 240:310], np.s_[200:320, 100:220]],
    ids=["air", "table", "heart", "one lung"],
)
def test_a_slice_that_shows_little_keeps_its_rescale(part):
    values = scans.chest()[part]
    np.testing.assert_array_equal(read(scans.ct_dataset(values)).grey, lung_window(values))


def test_real_slices_under_a_wrong_intercept(real_data):
    paths = [*real_data.glob("dicom/*/*axial.dcm"), *real_data.glob("dicom/covid-ct-md/*/IM006*")]
    assert paths
    for path in paths:
        dataset = pydicom.dcmread(path)
        dataset.SOPInstanceUID = scans.make_uid()
        clean = read(dataset).grey
        for change in (1024, -2048):
            dataset.RescaleIntercept += change
            np.testing.assert_array_equal(read(dataset).grey, clean)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("macro", "attributes", "reason"),
    [
        ("CTImageFrameType", {"VolumeBasedCalculationTechnique": "MAX_IP"}, "projection"),
        ("CTImageFrameType", {"VolumeBasedCalculationTechnique": "VOLUME_RENDER"}, "projection"),
        ("CTImageFrameType", {"FrameType": r"DERIVED\PRIMARY\VOLUME\MAXIMUM"}, "projection"),
        ("CTImageFrameType", {"FrameType": r"DERIVED\PRIMARY\VOLUME\MINIMUM"}, "projection"),
        ("CTImageFrameType", {"FrameType": r"DERIVED\PRIMARY\VOLUME\NONE\MAT_SPECIFIC"}, "map"),
        ("CTImageFrameType", {"FrameType": r"DERIVED\PRIMARY\VOLUME\NONE\EFF_ATOMIC_NUM"}, "map"),
        (
            "RealWorldValueMapping",
            {"MeasurementUnitsCodeSequence": [scans.dataset_of(CodeValue="mg/cm3")]},
            "map",
        ),
    ],
)
def test_enhanced_frames_that_are_not_slices(macro, attributes, reason, is_shared):
    dataset = scans.enhanced_dataset([HU] * 2)
    groups = dataset.PerFrameFunctionalGroupsSequence
    for group in groups:
        group.PixelValueTransformationSequence[0].RescaleType = "US"
    group = dataset.SharedFunctionalGroupsSequence[0] if is_shared else groups[0]
    setattr(group, f"{macro}Sequence", [scans.dataset_of(**attributes)])
    first, second = sources_in("x", scans.dicom_bytes(dataset))
    with pytest.raises(SkippedError, match=reason):
        first.read()
    assert bool(second.refusal) == is_shared


def test_a_monoenergetic_image_is_a_slice():
    dataset = scans.ct_dataset(HU, ImageType=r"DERIVED\SECONDARY\AXIAL\VMI", RescaleType="HU")
    np.testing.assert_array_equal(read(dataset).grey, GREY)
