import numpy as np
import pydicom
import pytest

from covidnets.imaging.canvas import CanvasSize, fit
from covidnets.imaging.prepare import prepare
from covidnets.imaging.window import brightened
from covidnets.scans.slices import Slice, lung_window
from tests.samples import chest, window

LEVELS = np.arange(256, dtype=np.uint8)[None]
FAT_AND_MUSCLE = lung_window(np.array([-80.0, 80.0]))
WIDE_OR_HIGH = [(-400, 1500), (-300, 1400), (-400, 2000), (-200, 2000), (-500, 3000)]


def tissue_on_canvas(hounsfield, level, width):
    grey = window(hounsfield, level, width).clip(0, 255).round().astype(np.uint8)
    prepared = prepare(Slice(grey), CanvasSize())
    assert prepared.measures.brightness < FAT_AND_MUSCLE[0]
    return np.percentile(prepared.canvas[prepared.box.region], 80)


@pytest.mark.parametrize("setting", WIDE_OR_HIGH)
def test_tissue_gets_a_level_that_it_has_in_the_lung_window(setting):
    assert FAT_AND_MUSCLE[0] < tissue_on_canvas(chest(), *setting) < FAT_AND_MUSCLE[1]


@pytest.mark.parametrize("setting", WIDE_OR_HIGH)
def test_so_it_does_on_a_real_slice(real_data, setting):
    file = pydicom.dcmread(sorted((real_data / "dicom/covid-ct-md/normal").iterdir())[12])
    hounsfield = pydicom.pixels.apply_modality_lut(file.pixel_array, file)
    assert FAT_AND_MUSCLE[0] < tissue_on_canvas(hounsfield, *setting) < FAT_AND_MUSCLE[1]


@pytest.mark.parametrize(("air", "tissue"), [(60, 226), (0, 255), (117, 117), (0, 5)])
def test_bright_and_blank_pictures_stay_as_they_are(air, tissue):
    np.testing.assert_array_equal(brightened(LEVELS, air, tissue), LEVELS)


def test_a_stout_patient_in_the_lung_window_stays_as_scanned():
    grey = lung_window(np.where(chest() > -200, -95.0, chest()))
    prepared = prepare(Slice(grey), CanvasSize())
    np.testing.assert_array_equal(prepared.canvas, fit(grey[prepared.crop.region], CanvasSize())[0])


def test_a_step_in_tissue_makes_no_jump():
    tables = np.array([brightened(LEVELS, 0, tissue) for tissue in range(150, 230)], int)
    assert np.abs(np.diff(tables, axis=0)).max() <= 7


def test_ground_glass_that_fills_a_tight_crop_is_not_darkened_to_clear_lung():
    assert brightened(LEVELS, air=120, tissue=190)[0, 120] == 120
