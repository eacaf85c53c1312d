import cv2
import numpy as np
import pytest

from covidnets.imaging.canvas import PADDING, CanvasSize, fit
from covidnets.imaging.grain import smoothed
from covidnets.imaging.prepare import prepare
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import Slice, lung_window
from tests.samples import chest

SIZES = [CanvasSize(), CanvasSize(160, 224)]


def noisy(grey, strength):
    noise = np.random.default_rng(0).normal(0, strength, grey.shape)
    return (grey + noise).round().clip(0, 255).astype(np.uint8)


def only_fitted(slice, prepared):
    return fit(slice.grey[prepared.crop.region], CanvasSize(*prepared.canvas.shape))[0]


def test_a_noisy_slice_comes_much_closer_to_the_clean_one_and_keeps_its_padding():
    clean = Slice(lung_window(chest()))
    thin = Slice(noisy(clean.grey, 30))
    prepared = prepare(thin, CanvasSize())
    wanted = only_fitted(clean, prepared).astype(float)
    assert np.std(prepared.canvas - wanted) < 0.6 * np.std(only_fitted(thin, prepared) - wanted)
    prepared.canvas[prepared.box.region] = PADDING
    assert prepared.box.width * prepared.box.height < prepared.canvas.size
    assert (prepared.canvas == PADDING).all()


@pytest.mark.parametrize("size", SIZES)
def test_ordinary_scanner_slices_stay_as_scanned(real_data, size):
    files = sorted((real_data / "dicom/covid-ct-md").glob("*/*"))[::3]
    assert len(files) == 24
    for file in files:
        slice = read_slice(file.read_bytes())
        canvas, box = fit(slice.grey[prepare(slice, size).crop.region], size)
        np.testing.assert_array_equal(smoothed(canvas[box.region], size), canvas[box.region])


def test_vessels_on_a_small_canvas_are_not_taken_for_grain():
    slice = Slice(lung_window(chest()))
    prepared = prepare(slice, CanvasSize(64, 96))
    np.testing.assert_array_equal(prepared.canvas, only_fitted(slice, prepared))


def test_a_faint_patch_keeps_its_contrast():
    lung = np.full((200, 200), 90, np.uint8)
    cv2.circle(lung, (100, 100), 12, 110, cv2.FILLED)
    grey = smoothed(noisy(lung, 25), CanvasSize())
    assert grey[93:108, 93:108].mean() - grey[:80].mean() == pytest.approx(20, abs=3)
    assert grey[:80].std() < 10


def test_a_little_more_noise_makes_no_jump():
    flat = np.full((100, 100), 128, np.uint8)
    left = [smoothed(noisy(flat, each), CanvasSize()).std() for each in np.arange(4, 30, 0.1)]
    assert np.abs(np.diff(left)).max() < 0.7


@pytest.mark.parametrize("shape", [(1, 1), (1, 349), (253, 1)])
def test_a_single_row_or_column_keeps_its_shape(shape):
    assert smoothed(noisy(np.full(shape, 128), 60), CanvasSize()).shape == shape
