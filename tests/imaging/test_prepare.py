import csv
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from covidnets.imaging.canvas import Box, CanvasSize, fit
from covidnets.imaging.phantom import draw_phantom
from covidnets.imaging.prepare import prepare
from covidnets.imaging.screen import ScreenLimits, refusal
from covidnets.scans.reading import Slice, read_slice
from covidnets.scans.slices import lung_window
from tests.samples import chest

SIZE = CanvasSize()
HU = chest()
GREY = lung_window(HU)
ROW, COLUMN = np.indices(HU.shape)
# Air with body on both sides of it, above the table.
BODY = (np.cumsum(HU > -200, axis=1) > 0) & (np.cumsum(HU[:, ::-1] > -200, axis=1) > 0)[:, ::-1]
LUNGS = BODY & (HU < -700) & (abs(ROW - 256) < 130)


def edges(box):
    return np.array([box.top, box.left, box.top + box.height, box.left + box.width])


def crop_of(grey):
    return prepare(Slice(grey), SIZE).crop


def test_the_phantom_is_seeded():
    assert (draw_phantom().shape, draw_phantom().dtype) == ((512, 512), np.uint8)
    np.testing.assert_array_equal(draw_phantom(), GREY)
    assert (draw_phantom(1) != GREY).any()


def test_the_crop_holds_the_lungs_with_a_small_margin():
    prepared = prepare(Slice(GREY), SIZE)
    rows, columns = np.nonzero(LUNGS)
    lungs = [rows.min(), columns.min(), rows.max(), columns.max()]
    margins = (edges(prepared.crop) - lungs) * [-1, -1, 1, 1]
    assert 5 <= margins.min() <= margins.max() <= 24
    canvas, box = fit(GREY[prepared.crop.region], SIZE)
    np.testing.assert_array_equal(prepared.canvas, canvas)
    assert prepared.box == box


@pytest.mark.parametrize(
    ("airless", "value"),
    [(ROW > 250, 30), (ROW < 240, 30), (COLUMN > 256, 30), (COLUMN < 256, 30), (ROW > 0, -380)],
    ids=["back", "front", "left", "right", "ground-glass"],
)
def test_consolidated_lung_stays_in_the_crop(airless, value):
    crop = crop_of(lung_window(np.where(BODY & (HU < -400) & airless, value, HU)))
    assert LUNGS[crop.region].sum() > 0.95 * LUNGS.sum()
    assert crop.height * crop.width < 0.45 * HU.size


@pytest.mark.parametrize("margin", [0, 117, 255])
def test_margins_round_the_slice_do_not_move_the_crop(margin):
    crop = crop_of(np.pad(GREY, ((40, 70), (150, 90)), constant_values=margin))
    assert np.abs(edges(crop) - [40, 150, 40, 150] - edges(crop_of(GREY))).max() <= 8


@pytest.mark.parametrize("added", [((60, 20), (0, 0)), ((0, 1), (3, 0)), ((300, 7), (41, 500))])
@pytest.mark.parametrize("noise", [0, 25])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[130:400, 70:450]], ids=["whole", "cut"])
def test_more_air_round_the_patient_gives_the_same_canvas(added, noise, view):
    air = np.random.default_rng(0).normal(-1000, noise, np.pad(HU[view], added).shape)
    padded = np.where(np.pad(np.ones_like(HU[view]), added), np.pad(HU[view], added), air)
    plain, wider = (prepare(Slice(lung_window(each)), SIZE) for each in (HU[view], padded))
    np.testing.assert_array_equal(wider.canvas, plain.canvas)
    assert wider.measures == plain.measures


def test_arms_and_the_scan_circle_do_not_move_the_crop():
    arms = (abs(COLUMN - 256) - 235) ** 2 + (ROW - 120) ** 2 < 45**2
    grey = np.where(arms, 225, GREY)
    grey[np.hypot(ROW - 256, COLUMN - 256) > 256] = 0
    assert np.abs(edges(crop_of(grey)) - edges(crop_of(GREY))).max() <= 6


@pytest.mark.parametrize("trim", [-10, 0, 20])
def test_a_cropped_slice_is_left_whole(trim):
    top, left, bottom, right = edges(crop_of(GREY)) + trim * np.array([1, 1, -1, -1])
    grey = GREY[top:bottom, left:right]
    assert crop_of(grey) == Box(0, 0, *grey.shape)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    shape=st.tuples(*[st.integers(1, 5) | st.integers(1, 700)] * 2),
    cell=st.integers(1, 90),
    levels=st.integers(1, 4),
    seed=st.integers(0, 1000),
)
def test_any_picture_is_prepared(shape, cell, levels, seed):
    cells = np.random.default_rng(seed).integers(0, levels, [side // cell + 1 for side in shape])
    grey = (cells * 85).astype(np.uint8).repeat(cell, 0).repeat(cell, 1)[: shape[0], : shape[1]]
    prepared = prepare(Slice(grey), CanvasSize(32, 48))
    assert prepared.canvas.shape == (32, 48)
    assert grey[prepared.crop.region].shape == (prepared.crop.height, prepared.crop.width)
    assert np.isfinite(list(vars(prepared.measures).values())).all()


def passes(prepared):
    return refusal(prepared.measures, ScreenLimits()) is None


def test_training_slices_stay_whole_and_pass_the_screen(real_data):
    with (real_data / "sars-cov-2-ct-split.csv").open() as file:
        folders = [row["folder"] for row in csv.DictReader(file) if row["split"] == "train"]
    paths = [
        path for name in folders for path in sorted((real_data / "sars-cov-2-ct" / name).iterdir())
    ]
    whole, passed = [], []
    for path in paths[::5]:
        slice = read_slice(path.read_bytes())
        prepared = prepare(slice, SIZE)
        whole.append(prepared.crop == Box(0, 0, *slice.grey.shape))
        passed.append(passes(prepared))
    assert np.mean(whole) > 0.99
    assert np.mean(passed) > 0.99


@pytest.mark.parametrize("series", ["covid", "normal", "pneumonia"])
def test_real_series_pass_along_the_lungs_and_not_beyond(real_data, series):
    paths = (real_data / "dicom" / "covid-ct-md" / series).iterdir()
    slices = sorted((read_slice(path.read_bytes()) for path in paths), key=lambda s: s.position)
    prepared = [prepare(each, SIZE) for each in slices]
    passed = np.flatnonzero([passes(each) for each in prepared])
    assert len(passed) == np.ptp(passed) + 1 > 0.65 * len(slices)
    assert passed[-1] < len(slices) - 1  # Each series goes on into the neck.
    assert all(1 < prepared[at].crop.width / prepared[at].crop.height < 2.5 for at in passed)


def test_other_scanners_pass(real_data):
    paths = [*real_data.glob("dicom/lung-pet-ct-dx/*/*"), *real_data.glob("dicom/*/*-axial.dcm")]
    assert [passes(prepare(read_slice(path.read_bytes()), SIZE)) for path in paths] == [True] * 4


def test_other_hospitals_diseased_slices_pass_and_their_necks_and_abdomens_do_not(real_data):
    """`pytest -s` prints the figures in docs/screen.md."""
    folder, found = real_data / "outside", defaultdict(list)
    with (folder / "slices.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "train"]
    for row in rows:
        has_lung_mask = row["source"] in ("lctsc", "radiopaedia")
        if row["shows_disease"] != "yes" and not has_lung_mask:
            continue
        prepared = prepare(read_slice((folder / row["path"]).read_bytes()), SIZE)
        mask = np.asarray(Image.open(folder / row["mask"])) > 0 if row["mask"] else np.zeros(1)
        if row["shows_disease"] == "yes":
            found[row["source"]].append(not passes(prepared))
        if has_lung_mask and not mask.any():
            found["passed beyond the lungs"].append(passes(prepared))
        elif has_lung_mask and mask.mean() > 0.01:
            found["lung cut off"].append(mask[prepared.crop.region].sum() < 0.97 * mask.sum())
    for name, misses in found.items():
        print(f"{name}: {sum(misses)} of {len(misses)}")
        # One in a hundred of CC-CCII's slices that are marked as diseased shows no lung at all.
        assert np.mean(misses) <= (0.02 if name == "cc-ccii" else 0.01)
    assert len(found) == 6
