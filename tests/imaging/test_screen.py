import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from pydicom.data import get_testdata_file

from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.phantom import draw_phantom
from covidnets.imaging.prepare import prepare
from covidnets.imaging.screen import (
    NO_LUNG,
    ORDINARY,
    Measures,
    ScreenLimits,
    fit_limits,
    passes,
    refusal,
)
from covidnets.scans.reading import Slice, read_slice
from covidnets.scans.slices import lung_window
from tests.samples import chest, ct_dataset, dicom_bytes, picture_bytes, window

HU = chest(1)
GREY = lung_window(HU)
NOISE = np.random.default_rng(0).standard_normal(HU.shape)
Y, X = np.mgrid[-1:1:512j, -1:1:512j]


def measures_of(levels):
    return prepare(Slice(np.clip(levels, 0, 255).astype(np.uint8)), CanvasSize()).measures


def refusal_of(data):
    return refusal(prepare(read_slice(data), CanvasSize()).measures, ScreenLimits())


def refused(measures, limits):
    return sum(not passes(each, limits) for each in measures)


def blur(levels, sigma):
    return cv2.GaussianBlur(levels.astype(np.float32), (0, 0), sigma)


def ovals(*shapes):
    """Hounsfield units from (x, y, half width, half height, value), drawn in order, mirrored."""
    image = np.full(X.shape, -1000.0)
    for x, y, width, height, value in shapes:
        image[np.hypot((abs(X) - x) / width, (Y - y) / height) < 1] = value
    return blur(image, 1) + 15 * NOISE


def text(size):
    page = Image.new("L", (500, 380), 255)
    words = "Dose report\nCTDIvol 8.4 mGy DLP 301 mGy cm, helical chest\n" * 15
    ImageDraw.Draw(page).multiline_text((20, 15), words, 0, ImageFont.load_default(size))
    return np.asarray(page)


def radiograph():
    lungs = np.exp(-(((abs(X) - 0.4) / 0.27) ** 4) - (Y / 0.6) ** 4)
    ribs = np.sin(28 * Y - 14 * X**2) > 0.3
    return (205 + 30 * Y - 140 * lungs + 28 * blur(ribs, 2)) * np.exp(
        -((X / 0.93) ** 12)
    ) + 3 * NOISE


TRUNK = [(0, 0, 0.85, 0.62, -100), (0, 0, 0.74, 0.52, 45), (0, 0.27, 0.11, 0.1, 400)]
BODY_PARTS = {
    "head": ovals(
        (0, 0, 0.58, 0.8, 40),
        (0, 0.05, 0.53, 0.7, 900),
        (0, 0.25, 0.45, 0.45, 35),
        (0.22, -0.42, 0.13, 0.16, -930),
        (0.04, -0.48, 0.025, 0.2, -800),
        (0.42, 0.2, 0.05, 0.08, -600),
    ),
    "neck": ovals((0, 0, 0.36, 0.34, 40), (0, 0.08, 0.08, 0.07, 500), (0, -0.18, 0.06, 0.07, -950)),
    "bowel-gas": ovals(*TRUNK, (0.35, -0.25, 0.16, 0.11, -990), (0.58, 0.05, 0.08, 0.1, -980)),
    "faeces": ovals(*TRUNK, (0.3, -0.28, 0.14, 0.1, -650), (0.58, 0, 0.07, 0.08, -600)),
    "pelvis": ovals(*TRUNK[:2], (0.45, 0, 0.13, 0.13, 500), (0, 0.28, 0.11, 0.11, -850)),
    "legs": ovals((0.42, 0, 0.33, 0.35, 40), (0.42, 0, 0.07, 0.07, 1000)),
}
OTHER_PICTURES = {
    "noise": 128 + 60 * NOISE,
    "clouds": 128 + 2500 * blur(NOISE, 12),
    "gradient": 128 + 127 * X,
    "chequers": 255 * (np.sin(12 * X) * np.sin(12 * Y) > 0),
    "small-text": text(12),
    "large-text": text(60),
    "white-text": ~text(24),
    "radiograph": radiograph(),
    "negative": ~GREY,
    "soft-tissue-window": window(HU, 40, 400),
}
OTHER_SCANNERS = {
    "noisy": GREY + 14 * NOISE,
    "sharpened": 3.0 * GREY - 2 * blur(GREY, 1.5),
    "blurred": blur(GREY, 1.8),
    "jpeg": read_slice(picture_bytes(GREY, "JPEG", quality=25)).grey,
    "narrow-window": window(HU, -700, 1000),
    "wide-window": window(HU, -400, 2000),
    "small": cv2.resize(GREY, (160, 160), interpolation=cv2.INTER_AREA),
    "large": cv2.resize(GREY, (1400, 1400)),
    "one-lung": np.where((X > 0) & (np.hypot(X / 0.75, Y / 0.56) < 1), 228, GREY),
}


def test_phantoms_pass():
    assert refused([measures_of(draw_phantom(seed)) for seed in range(10)], ScreenLimits()) == 0


@pytest.mark.parametrize("name", OTHER_SCANNERS)
def test_other_scanners_and_viewers_pass(name):
    assert refused([measures_of(OTHER_SCANNERS[name])], ScreenLimits()) == 0


def test_apexes_pass_in_a_picture_too_small_to_show_their_vessels():
    apexes = ovals(*TRUNK, (0.2, 0.05, 0.12, 0.17, -860), (0, -0.2, 0.04, 0.05, -990))
    small = cv2.resize(lung_window(apexes), (128, 128), interpolation=cv2.INTER_AREA)
    assert refused([measures_of(blur(small, 0.8))], ScreenLimits()) == 0


@pytest.mark.parametrize("measure", ["depth", "symmetry"])
def test_a_body_must_have_the_shape_of_a_trunk(measure):
    lopsided = np.pad(GREY, ((0, 0), (0, 700)), constant_values=GREY[0, 0])
    lopsided[225:285, 400:] = GREY[256, 256]
    shape = cv2.resize(GREY, (1024, 256)) if measure == "depth" else lopsided
    assert getattr(measures_of(shape), measure) < getattr(ScreenLimits(), measure)
    assert getattr(measures_of(GREY), measure) > getattr(ORDINARY, measure)


@pytest.mark.parametrize("level", [0, 117, 255])
def test_blank_images(level):
    assert "blank" in refusal_of(picture_bytes(np.full((300, 400), level, np.uint8)))


def test_colour_pictures_but_not_coloured_annotations():
    annotated = np.dstack([GREY] * 3)
    annotated[20:40, 20:200] = 255, 255, 0
    assert refusal_of(picture_bytes(annotated)) is None
    assert "colour" in refusal_of(picture_bytes(cv2.applyColorMap(GREY, cv2.COLORMAP_VIRIDIS)))


@pytest.mark.parametrize("name", OTHER_PICTURES)
def test_other_pictures(name):
    assert refused([measures_of(OTHER_PICTURES[name])], ScreenLimits()) == 1


@pytest.mark.parametrize("name", BODY_PARTS)
def test_other_body_parts_in_any_window(name):
    hounsfield = BODY_PARTS[name].clip(-1024)
    assert refusal_of(dicom_bytes(ct_dataset(hounsfield)))
    pictures = [window(hounsfield, *each) for each in [(40, 400), (40, 80), (400, 1800)]]
    assert refused([measures_of(each) for each in pictures], ScreenLimits()) == 3


@pytest.mark.parametrize("name", ["693_J2KI.dcm", "J2K_pixelrep_mismatch.dcm", "CT_small.dcm"])
def test_real_heads_and_a_spine(name):
    assert re.search(r"chest|lung", refusal_of(Path(get_testdata_file(name)).read_bytes()))


def test_a_real_photograph_in_grey():
    from matplotlib.cbook import get_sample_data

    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        assert refused([measures_of(np.asarray(photograph.convert("L")))], ScreenLimits()) == 1


@pytest.mark.parametrize("count", [0, 1, 300])
def test_ordinary_slices_keep_the_default_limits(count):
    assert fit_limits([measures_of(GREY)] * count) == ScreenLimits()


def test_a_few_bad_validation_slices_do_not_open_the_screen():
    assert fit_limits([NO_LUNG] * 3 + [measures_of(GREY)] * 297) == ScreenLimits()


@pytest.mark.parametrize("count", [3, 99, 500])
def test_limits_widen_for_a_different_data_set(count):
    random, usual = np.random.default_rng(count), asdict(measures_of(GREY))
    measures = [
        Measures(**{name: value * random.uniform(0.4, 1) for name, value in usual.items()})
        for _ in range(count)
    ]
    assert refused(measures, ScreenLimits()) > count / 2
    limits = ScreenLimits(**json.loads(json.dumps(asdict(fit_limits(measures)))))
    assert refused(measures, limits) <= count / 100
    assert refused([NO_LUNG], limits) == 1


def test_only_the_limit_that_is_in_the_way_widens():
    limits = fit_limits([replace(measures_of(GREY), greyness=0.1)])
    assert limits.greyness < 0.1
    assert replace(limits, greyness=ScreenLimits.greyness) == ScreenLimits()
