import gzip
import io

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from tests.samples import (
    LOSSLESS_SYNTAXES,
    ct_dataset,
    dicom_bytes,
    enhanced_dataset,
    make_uid,
    small_chest,
)

HU = small_chest()
GREY = lung_window(HU)
UNSIGNED = (HU + 1024).astype(np.uint16)
ROWS, COLUMNS = np.ogrid[-1 : 1 : HU.shape[0] * 1j, -1 : 1 : HU.shape[1] * 1j]
OUTSIDE = ROWS**2 + COLUMNS**2 > 1.5


def read(hounsfield=HU, **options):
    return read_slice(dicom_bytes(ct_dataset(hounsfield, **options)))


def test_the_window_matches_the_training_screenshots():
    values = np.array([-3024, -1024, -1000, -100, 40, 200, 3000, np.nan])
    assert lung_window(values).tolist() == [60, 60, 64, 207, 230, 255, 255, 60]


@pytest.mark.parametrize("word", [np.int16, np.uint16])
@pytest.mark.parametrize("intercept", [0, -1000, -1024, -8192, -32768, 500])
def test_the_window_is_exact_for_every_word(word, intercept):
    words = np.arange(1 << 16).astype(word)
    hounsfield = (words.astype(int) + intercept).clip(-1024, 200)
    expected = ((hounsfield + 1400) * 255 + 800) // 1600
    np.testing.assert_array_equal(lung_window(words, 1, intercept), expected)


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES.values(), ids=LOSSLESS_SYNTAXES)
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"BitsStored": 12},
        {"stored": HU, "RescaleIntercept": 0},
        {"stored": HU, "RescaleIntercept": 0, "BitsStored": 13},
        {"stored": UNSIGNED * 2 + 200, "RescaleSlope": 0.5, "RescaleIntercept": -1124},
    ],
    ids=["unsigned", "12-bit", "signed", "signed-13-bit", "rescaled"],
)
def test_lossless_storage_changes_nothing(syntax, storage):
    result = read(syntax=syntax, position=-12.5, **storage)
    np.testing.assert_array_equal(result.grey, GREY)
    assert (result.series, result.position) == (make_uid("chest"), -12.5)


@pytest.mark.parametrize(
    "options",
    [
        {"syntax": uid.JPEGLosslessSV1, "fragments": 3},
        {"stored": UNSIGNED | 0x8000, "BitsStored": 12},
        {"stored": HU, "RescaleIntercept": None, "RescaleSlope": None},
        {"ImageOrientationPatient": None, "PixelSpacing": None, "ImageType": None},
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"]},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"Modality": None},
        {"NumberOfFrames": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_unusual_but_sound_files(options):
    np.testing.assert_array_equal(read(**options).grey, GREY)


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"stored": 4095 - UNSIGNED, "RescaleSlope": -1, "RescaleIntercept": 3071},
        {"stored": 4095 - UNSIGNED, "BitsStored": 12},
        {"stored": ~UNSIGNED},
    ],
)
def test_monochrome1(storage):
    np.testing.assert_array_equal(
        read(PhotometricInterpretation="MONOCHROME1", **storage).grey, GREY
    )


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
@pytest.mark.parametrize(("value", "vr"), [(-2000, "SS"), (3000, "SS"), (0, "SS"), (63536, "US")])
def test_padding_turns_into_air_and_tissue_of_the_same_value_stays(syntax, value, vr):
    stored = np.where(OUTSIDE, value, HU.astype(int)).astype(np.int16)
    dataset = ct_dataset(HU, stored=stored, RescaleIntercept=0, syntax=syntax)
    dataset.add_new("PixelPaddingValue", vr, value)
    assert (HU == 0).any()
    expected = lung_window(np.where(OUTSIDE, -1024, HU))
    np.testing.assert_array_equal(read_slice(dicom_bytes(dataset)).grey, expected)


@pytest.mark.parametrize(
    ("stored", "cosines"),
    [
        (HU[::-1, ::-1], [-1, 0, 0, 0, -1, 0]),
        (HU[:, ::-1], [-1, 0, 0, 0, 1, 0]),
        (HU[::-1], [1, 0, 0, 0, -1, 0]),
        (HU.T, [0, 1, 0, 1, 0, 0]),
        (np.rot90(HU), [0, 1, 0, -1, 0, 0]),
        (np.rot90(HU, -1), [0, -1, 0, 1, 0, 0]),
    ],
)
def test_any_axial_orientation_is_turned_upright(stored, cosines):
    result = read(stored, position=7, ImageOrientationPatient=cosines)
    np.testing.assert_array_equal(result.grey, GREY)
    assert result.position == 7


def test_a_tilted_slice_lies_where_its_centre_does():
    result = read(ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28], PixelSpacing=[2, 2])
    assert result.position == pytest.approx(-0.28 * (HU.shape[0] - 1))


@pytest.mark.parametrize("transposed", [False, True])
def test_pixels_become_square(transposed):
    tall = HU.repeat(2, axis=0)
    options = {"ImageOrientationPatient": [0, 1, 0, 1, 0, 0]} if transposed else {}
    spacing = [1, 0.5] if transposed else [0.5, 1]
    grey = read(tall.T if transposed else tall, PixelSpacing=spacing, **options).grey
    assert np.abs(grey.astype(int) - GREY.repeat(2, axis=0).repeat(2, axis=1)).mean() < 4


def test_functional_groups_of_a_single_frame():
    result = read_slice(dicom_bytes(enhanced_dataset([HU])))
    np.testing.assert_array_equal(result.grey, GREY)
    assert result.position == 0


@pytest.mark.parametrize("implicit", [False, True])
def test_a_file_without_preamble_or_meta_information(implicit):
    dataset = ct_dataset(HU)
    del dataset.file_meta
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, dataset, implicit_vr=implicit, little_endian=True)
    np.testing.assert_array_equal(read_slice(buffer.getvalue()).grey, GREY)


def test_a_gzipped_file():
    np.testing.assert_array_equal(read_slice(gzip.compress(dicom_bytes(ct_dataset(HU)))).grey, GREY)


def test_a_file_that_pydicom_compressed():
    dataset = pydicom.dcmread(get_testdata_file("CT_small.dcm"))
    expected = lung_window(dataset.pixel_array + float(dataset.RescaleIntercept))
    dataset.compress(uid.RLELossless, encoding_plugin="pydicom")
    np.testing.assert_array_equal(read_slice(dicom_bytes(dataset)).grey, expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localizer"),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, "dose report"),
        ({"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]}, "dose report"),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]}, "projection"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "stored": GREY}, "screen capture"),
        ({"SOPClassUID": uid.XRayRadiationDoseSRStorage, "Modality": "SR"}, "dose report"),
        ({"SOPClassUID": uid.RawDataStorage}, "not an image"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "coronal"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "sagittal"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0.68, -0.73]}, "coronal"),
        ({"Modality": "MR"}, "MR image"),
        ({"Modality": "DX"}, "radiograph"),
        ({"Modality": "XA"}, "another modality"),
        ({"SamplesPerPixel": 3}, "colour"),
        ({"RescaleType": "MGML"}, "not in Hounsfield"),
    ],
)
def test_skipped(options, reason):
    with pytest.raises(SkippedError, match=reason):
        read(**options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"RescaleIntercept": None, "stored": UNSIGNED + 500}, "ambiguous"),
        ({"RescaleSlope": 0}, "RescaleSlope"),
        ({"PhotometricInterpretation": "MONOCHROME1", "stored": 9000 - UNSIGNED}, "ambiguous"),
        ({"ImageOrientationPatient": [0] * 6}, "orientation"),
        ({"ImageOrientationPatient": [1, 0, 0]}, "ImageOrientationPatient"),
        ({"PixelSpacing": [0.01, 5]}, "as long as wide"),
        ({"Columns": HU.shape[1] - 4}, "does not match"),
        ({"Rows": HU.shape[0] + 1}, "does not match"),
        ({"Rows": HU.shape[0] + 1, "syntax": uid.JPEGLosslessSV1}, "damaged"),
        ({"Rows": HU.shape[0] + 1, "syntax": uid.RLELossless}, "damaged"),
        ({"NumberOfFrames": 2}, "split it first"),
    ],
)
def test_errors(options, reason):
    with pytest.raises(BadInputError, match=reason):
        read(**options)


@pytest.mark.parametrize("name", ["rle", "jpeg-lossless", "jpeg-ls", "jpeg-2000"])
def test_a_short_codestream_in_a_whole_file_is_an_error(name):
    dataset = ct_dataset(HU, syntax=LOSSLESS_SYNTAXES[name])
    frame = pydicom.encaps.get_frame(dataset.PixelData, 0)
    dataset.PixelData = pydicom.encaps.encapsulate([frame[:-400]])
    with pytest.raises(BadInputError, match="damaged"):
        read_slice(dicom_bytes(dataset))
