import gc
import gzip
import itertools
import tempfile

import imagecodecs
import numpy as np
import psutil
import pytest
from pydicom import uid

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans import streams, volumes
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from covidnets.scans.sources import find_sources, sources_in
from tests import samples as scans

SLICES = [scans.small_chest(seed) for seed in range(3)]
GREYS = [lung_window(each) for each in SLICES]
AXES = [
    "".join(order)
    for directions in itertools.product("LR", "PA", "SI")
    for order in itertools.permutations(directions)
]


def check_volume(name, data):
    """The file splits into SLICES, 2 mm apart, and each can be read again in any order."""
    sources = list(sources_in(name, data))
    assert [(s.path, s.volume, s.frame) for s in sources] == [
        (f"{name}#{frame}", name, frame) for frame in (1, 2, 3)
    ]
    encoded = [source.read() for source in sources]
    assert [source.read() for source in reversed(sources)] == encoded[::-1]
    slices = sorted(map(read_slice, encoded), key=lambda each: each.position)
    assert [each.position for each in slices] == [0, 2, 4]
    np.testing.assert_array_equal([each.grey for each in slices], GREYS)
    return encoded


@pytest.mark.parametrize("syntax", scans.LOSSLESS_SYNTAXES.values(), ids=scans.LOSSLESS_SYNTAXES)
@pytest.mark.parametrize("undefined_lengths", [False, True])
def test_frames_keep_their_identity_on_the_client(syntax, undefined_lengths):
    dataset = scans.enhanced_dataset(SLICES, syntax=syntax)
    for element in dataset.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = undefined_lengths
            for item in element:
                item.is_undefined_length_sequence_item = undefined_lengths
    data = scans.dicom_bytes(dataset)
    check_volume("x", data)
    for source, position in zip(sources_in("x", data), (0, 2, 4), strict=True):
        header = source.header
        assert (header.patient_name, header.sop_uid) == (scans.PATIENT_NAME, dataset.SOPInstanceUID)
        assert (header.series_uid, header.position) == (dataset.SeriesInstanceUID, position)


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEG2000Lossless])
def test_frames_in_several_fragments_without_an_offset_table(syntax):
    check_volume("x", scans.dicom_bytes(scans.enhanced_dataset(SLICES, syntax=syntax, fragments=3)))


@pytest.mark.parametrize("count", [2, 4])
def test_a_wrong_frame_count_is_an_error(count):
    data = scans.dicom_bytes(scans.enhanced_dataset(SLICES, NumberOfFrames=count))
    with pytest.raises(BadInputError, match="damaged"):
        next(sources_in("x", data)).read()


def test_another_modality_is_skipped_once():
    (source,) = sources_in("x", scans.dicom_bytes(scans.enhanced_dataset(SLICES, Modality="MR")))
    with pytest.raises(SkippedError, match="MR image"):
        source.read()


@pytest.mark.parametrize("axes", AXES)
def test_every_nifti_axis_order(axes, monkeypatch):
    monkeypatch.setattr(volumes, "_BLOCK_BYTES", 10_000)
    check_volume("x.nii.gz", gzip.compress(scans.nifti_image(SLICES, axes=axes).to_bytes(), 1))


def test_nifti_text_fields_stay_behind():
    image = scans.nifti_image(SLICES)
    image.header["descrip"] = scans.PATIENT_ID
    assert scans.PATIENT_ID.encode() not in b"".join(check_volume("x.nii", image.to_bytes()))


def test_a_volume_with_a_wrong_checksum_gives_no_slice():
    # Longer than Python's read buffer, so that the listing does not reach the checksum.
    data = bytearray(gzip.compress(scans.nifti_image(np.tile(SLICES, (1, 8, 8))).to_bytes(), 0))
    data[5000] ^= 1
    sources = list(sources_in("x.nii.gz", bytes(data)))
    assert len(sources) == 3
    for source in sources:
        with pytest.raises(BadInputError, match="damaged"):
            source.read()


@pytest.mark.parametrize(
    ("pages", "options"),
    [
        (GREYS, {}),
        (GREYS, {"compression": "tiff_lzw"}),
        ([np.dstack([grey] * 3) for grey in GREYS], {"compression": "packbits"}),
        (GREYS, {"big_tiff": True}),
        ([np.rot90(grey) for grey in GREYS], {"tiffinfo": {274: 6}}),
        ([grey.astype(np.uint16) * 257 for grey in GREYS], {}),
        ([each.astype(np.int32) for each in SLICES], {}),
    ],
)
def test_tiff_pages(tmp_path, pages, options):
    (tmp_path / "x.tif").write_bytes(scans.tiff_bytes(pages, **options))
    sources = list(find_sources([tmp_path]))
    for index in (0, 1, 2, 2, 0):
        np.testing.assert_array_equal(read_slice(sources[index].read()).grey, GREYS[index])


@pytest.mark.parametrize(
    "options", [{"tile": (32, 32), "byteorder": ">"}, {"rowsperstrip": 7, "predictor": True}]
)
def test_tiff_pages_from_another_writer(options):
    pages = np.array(GREYS, np.uint16) * 257
    data = imagecodecs.tiff_encode(
        pages, photometric="minisblack", compression="deflate", description="SECRET", **options
    )
    encoded = [source.read() for source in sources_in("x.tif", data)]
    np.testing.assert_array_equal([read_slice(page).grey for page in encoded], GREYS)
    assert b"SECRET" not in b"".join(encoded)


def nested_volumes():
    volumes = {
        "a.dcm": scans.dicom_bytes(scans.enhanced_dataset(SLICES)),
        "b.nii.gz": gzip.compress(scans.nifti_image(SLICES, axes="SPL").to_bytes()),
        "c.tif": scans.tiff_bytes(GREYS, compression="tiff_lzw"),
    }
    return scans.zip_bytes({**volumes, "d.zip": scans.zip_bytes(volumes)})


# The exception is for the folders that pydicom's FileSet leaves to the garbage collector.
@pytest.mark.filterwarnings("error", "ignore:Implicitly cleaning up")
def test_volumes_in_nested_archives_leave_no_file_behind_or_open(tmp_path, monkeypatch):
    (tmp_path / "x.zip").write_bytes(nested_volumes())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(streams, "_SPOOL_IN_MEMORY", 1)
    gc.collect()
    descriptors = psutil.Process().num_fds()
    sources = []
    for source in find_sources([tmp_path / "x.zip"]):
        np.testing.assert_array_equal(read_slice(source.read()).grey, GREYS[source.frame - 1])
        assert [path.name for path in tmp_path.iterdir()] == ["x.zip"]
        assert psutil.Process().num_fds() <= descriptors + 6
        sources.append(source)
    assert len(sources) == 18
    assert sources[-1].path == f"{tmp_path}/x.zip/d.zip/c.tif#3"
    for index in (13, 1, 17, 4):
        np.testing.assert_array_equal(read_slice(sources[index].read()).grey, GREYS[index % 3])
    del sources, source
    assert psutil.Process().num_fds() == descriptors


def test_a_missing_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr(streams, "_SPOOL_IN_MEMORY", 1)
    with pytest.raises(BadInputError, match="TMPDIR"):
        next(sources_in("x.zip", nested_volumes())).read()
