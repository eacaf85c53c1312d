"""Properties that hold for every format, on seeded random input."""

import gzip
import logging
import subprocess
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from covidnets.errors import BadInputError, RefusedError
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from covidnets.scans.sources import sources_in
from tests import samples as scans

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)

SLICES = [scans.small_chest(seed)[::3, ::3] for seed in range(3)]
GREYS = [lung_window(each) for each in SLICES]


@cache
def samples():
    files = {f"x.{kind}": scans.picture_bytes(GREYS[0], kind) for kind in ("png", "jpeg", "bmp")}
    files["x.webp"] = scans.picture_bytes(GREYS[0], "webp")
    for compression in ("raw", "tiff_lzw", "tiff_adobe_deflate"):
        files[f"{compression}.tif"] = scans.picture_bytes(GREYS[0], "tiff", compression=compression)
        files[f"{compression}-pages.tif"] = scans.tiff_bytes(GREYS, compression=compression)
    for name, syntax in scans.LOSSLESS_SYNTAXES.items():
        files[f"{name}.dcm"] = scans.dicom_bytes(scans.ct_dataset(SLICES[0], syntax=syntax))
        enhanced = scans.enhanced_dataset(SLICES, syntax=syntax)
        files[f"{name}-frames.dcm"] = scans.dicom_bytes(enhanced)
    files["one.nii"] = scans.nifti_image(SLICES[:1]).to_bytes()
    files["x.nii"] = scans.nifti_image(SLICES, axes="SPL").to_bytes()
    files["x.nii.gz"] = gzip.compress(scans.nifti_image(SLICES).to_bytes())
    files |= scans.nrrd_files(SLICES) | scans.nrrd_files(SLICES, "gzip.nrrd", "gzip")
    voxels, shape = np.stack(SLICES).tobytes(), np.shape(SLICES)
    files["x.mha"] = scans.metaimage_bytes(voxels, shape)
    files["zlib.mha"] = scans.metaimage_bytes(zlib.compress(voxels), shape, CompressedData=True)
    files["encoded-1"] = next(sources_in("x", files["jpeg-ls.dcm"])).read()
    files["x.zip"] = scans.zip_bytes({name: files[name] for name in ("x.png", "rle-frames.dcm")})
    return files


def outcomes(name, data):
    results = []
    for source in sources_in(name, data):
        try:
            results.append(read_slice(source.read()).grey)
        except RefusedError as refusal:
            results.append(refusal)
    return results


@pytest.fixture
def _silent(capfd, caplog):
    caplog.set_level(logging.DEBUG)
    samples()
    caplog.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert not caught
    assert not caplog.get_records("call")
    assert capfd.readouterr() == ("", "")


@seeded
@given(
    hounsfield=arrays(
        np.int16,
        array_shapes(min_dims=2, max_dims=2, min_side=2),
        elements=st.integers(-1024, 3071),
    ),
    syntax=st.sampled_from(list(scans.LOSSLESS_SYNTAXES.values())),
    signed=st.booleans(),
    signs=st.tuples(*[st.sampled_from([1, -1])] * 2),
)
def test_any_values_survive_any_dicom_storage(hounsfield, syntax, signed, signs):
    stored = hounsfield[:: signs[1], :: signs[0]]
    options = {"stored": stored, "RescaleIntercept": 0} if signed else {}
    cosines = [signs[0], 0, 0, 0, signs[1], 0]
    dataset = scans.ct_dataset(stored, syntax=syntax, ImageOrientationPatient=cosines, **options)
    grey = read_slice(scans.dicom_bytes(dataset)).grey
    np.testing.assert_array_equal(grey, lung_window(hounsfield))


@pytest.mark.usefixtures("_silent")
@pytest.mark.parametrize("name", samples())
def test_a_truncated_file_is_an_error_and_never_another_image(name):
    data = samples()[name]
    whole = outcomes(name, data)
    assert all(isinstance(each, np.ndarray) for each in whole)
    for length in np.random.default_rng(0).integers(0, len(data), 40):
        results = outcomes(name, data[:length])
        errors = [each for each in results if isinstance(each, RefusedError)]
        assert all(isinstance(each, BadInputError) for each in errors), (length, errors)
        assert errors or len(results) == len(whole), length
        for result, expected in zip(results, whole, strict=False):
            assert isinstance(result, RefusedError) or np.array_equal(result, expected), length


@pytest.mark.usefixtures("_silent")
@pytest.mark.parametrize("name", samples())
def test_fuzzed_files_are_read_or_refused_without_a_word_about_the_patient(name):
    random = np.random.default_rng(1)
    refusals = []
    for _ in range(60):
        data = bytearray(samples()[name])
        # Headers lie at the start of most formats, and at the end of zip and some TIFF files.
        for at in random.integers(-200, min(len(data), 1500), random.integers(1, 5)):
            patches = (random.bytes(1), b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4), b"")
            patch = patches[random.integers(len(patches))]
            at %= len(data)
            data[at : at + max(len(patch), 1)] = patch
        refusals += [each for each in outcomes(name, bytes(data)) if isinstance(each, RefusedError)]
    assert refusals
    for refusal in refusals:
        assert "a fault in covidnets" not in str(refusal)
        assert "secret" not in str(refusal).lower()
        assert refusal.__cause__ is None
        assert refusal.__context__ is None or refusal.__suppress_context__


@pytest.mark.parametrize("fault", [TypeError, ValueError, KeyError, ZeroDivisionError])
@pytest.mark.parametrize("step", ["dicom._plane", "dicom.native_frames"])
def test_a_fault_of_our_own_is_not_called_damage(monkeypatch, step, fault):
    def fail(*_):
        raise fault(scans.PATIENT_ID)

    data = samples()["explicit.dcm"]
    monkeypatch.setattr(f"covidnets.scans.{step}", fail)
    with pytest.raises(fault):
        read_slice(data)
    (refusal,) = outcomes("x.dcm", data)
    assert str(refusal).startswith(f"a fault in covidnets, not in the file: {fault.__name__} in")
    assert scans.PATIENT_ID not in str(refusal)


def test_threads_leave_warnings_and_loggers_as_they_were():
    data = samples()["explicit.dcm"]
    before = list(warnings.filters), list(logging.getLogger("pydicom").handlers)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_slice, [data] * 100))
    assert (warnings.filters, logging.getLogger("pydicom").handlers) == before
    assert logging.getLogger("pydicom").propagate


def test_a_picture_imports_only_its_decoder_and_only_on_the_server(tmp_path):
    (tmp_path / "x.png").write_bytes(samples()["x.png"])
    script = """
import pathlib, sys
from covidnets.scans.sources import find_sources
from covidnets.scans.reading import read_slice
heavy = {"pydicom", "nibabel", "tifffile", "nrrd", "imagecodecs", "cv2", "torch", "scipy"}
data = next(find_sources([pathlib.Path(sys.argv[1])])).read()
print(*heavy & set(sys.modules), "|", end=" ")
read_slice(data)
print(*heavy & set(sys.modules))
"""
    imported = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert imported == "| imagecodecs\n"
