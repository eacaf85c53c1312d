import numpy as np
import pytest

from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from covidnets.training.evaluation.shortcuts import PERTURBATIONS, perturbed_file
from tests.samples import window


@pytest.mark.parametrize(
    ("name", "level", "width"),
    [
        ("window 100 HU lower", -700, 1600),
        ("window 100 HU higher", -500, 1600),
        ("narrow window, -700/1000", -700, 1000),
        ("wide window, -400/2000", -400, 2000),
    ],
)
def test_a_window_perturbation_gives_what_a_viewer_would_save(name, level, width):
    hounsfield = np.tile(np.linspace(-1000, 200, 256), (256, 1))
    saved = read_slice(perturbed_file(lung_window(hounsfield), PERTURBATIONS[name])).grey
    # Two roundings, of which a narrow window magnifies the first.
    assert np.abs(saved - window(hounsfield, level, width).clip(0, 255)).max() < 1.5


@pytest.mark.parametrize(("width", "noise"), [(512, 24), (350, 24), (175, 12)])
def test_a_sharp_kernels_noise_is_less_in_a_shrunken_picture(width, noise):
    change = PERTURBATIONS["sharp kernel, noise of 24 grey levels"]
    saved = read_slice(perturbed_file(np.full((128, width), 128, np.uint8), change)).grey
    assert saved.std() == pytest.approx(noise, rel=0.03)
