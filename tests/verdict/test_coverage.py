"""`healthy` needs both whole lungs; a disease does not."""

import csv
import random
from collections import defaultdict
from dataclasses import replace as replace_field

import numpy as np
import pytest
from msgspec.structs import replace

from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.prepare import prepare
from covidnets.imaging.screen import ScreenLimits
from covidnets.scans.reading import read_slice
from covidnets.verdict.records import draft_record
from tests.verdict.studies import COVID, ERROR, HEALTHY, folder, judge, scan, showing, skipped

STEPS = [0.6, 2.5, 5, 10, 15]


def assert_incomplete(records, reason=""):
    found = judge(records)
    assert (found.label, found.complete) == ("uncertain", False)
    assert any(each.startswith(f"incomplete: {reason}") for each in found.uncertain_because)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("extent", [(-60, 290), (-300, 400), (4, 247)])
def test_whole_clear_lungs_are_healthy(step, extent):
    found = judge(scan(step, *extent))
    assert (found.label, found.complete) == ("healthy", True)
    assert found.length_mm == pytest.approx(245, abs=15)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("start", "stop", "reason"),
    [
        (45, 290, "the base"),
        (-60, 215, "the top"),
        (50, 200, "the base"),
        (-60, 30, "too few"),
        (220, 290, "too few"),
        (100, 100.1, "too few"),
    ],
)
def test_part_of_the_lungs_can_be_ill_but_not_healthy(step, start, stop, reason):
    assert_incomplete(scan(step, start, stop), reason)
    found = judge(scan(step, start, stop, lambda _: COVID))
    assert (found.label, found.complete) == ("covid", False)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("hidden", [(100, 124), (70, 142), (30, 55), (-60, 55), (180, 290)])
@pytest.mark.parametrize("fate", ["absent", "skipped", "unreadable"])
def test_a_stretch_that_was_not_seen(step, hidden, fate):
    records = []
    for each in scan(step):
        if not hidden[0] <= each.position < hidden[1]:
            records.append(each)
        elif fate != "absent":
            records.append(skipped(each) if fate == "skipped" else ERROR)
    assert_incomplete(records)


def test_many_skipped_thin_slices_add_up_but_a_few_do_not():
    whole = scan(1)
    assert_incomplete([skipped(r) if row % 3 == 0 else r for row, r in enumerate(whole)], "slices")
    few = [skipped(r) if row % 40 == 0 else r for row, r in enumerate(whole)]
    assert judge([*few, ERROR]).label == "healthy"


def test_skipped_crescents_may_end_the_lungs_but_not_replace_them():
    def skipped_below(mm):
        return [replace(r, status="skipped") if r.position < mm else r for r in scan(1)]

    assert judge(skipped_below(30)).label == "healthy"
    assert_incomplete(skipped_below(45), "the base")


def test_an_unreadable_file_does_not_show_that_the_lungs_end():
    last, *rest = scan(12, 20)
    assert judge([skipped(last), *rest]).label == "healthy"
    assert_incomplete([replace(ERROR, position=last.position), *rest], "the base")


def test_slices_too_far_apart():
    assert_incomplete(scan(40))


def test_a_gap_adds_no_length():
    found = judge([each for each in scan(2) if not 100 <= each.position < 172])
    assert found.length_mm == pytest.approx(judge(scan(2)).length_mm - 72)


def test_bowel_gas_that_passes_for_lung_is_no_gap():
    gas = replace(scan(5, 10, 11)[0], position=-50.0)
    assert judge([*scan(5, -45), gas]).label == "healthy"


@pytest.mark.parametrize("airless", [(0, 250), (0, 110), (150, 250), (170, 250)])
def test_one_lung_without_air(airless):
    records = [
        replace(each, lung=each.lung / 2 * 1.2, balance=0.03)
        if airless[0] <= each.position <= airless[1]
        else each
        for each in scan(5)
    ]
    assert_incomplete(records, "much of one lung")


@pytest.mark.parametrize("fields", [{"position": 0.0}, {"position": None, "thickness": 5.0}])
def test_a_series_without_useful_positions_must_still_show_both_ends(fields):
    def unplaced(records):
        return [replace(each, **fields) for each in records]

    assert judge(unplaced(scan(5))).label == "healthy"
    assert_incomplete(unplaced(scan(5, 70)), "the base")
    assert_incomplete(unplaced(scan(5, stop=170)), "the top")


def test_one_slice_without_a_position_hides_no_gap():
    records = [each for each in scan(5) if not 100 <= each.position < 172]
    assert_incomplete([*records, replace(records[20], position=None)], "slices")


def test_picture_folders():
    clear = folder([HEALTHY] * 10)
    stray = replace(ERROR, status="skipped")
    assert judge([*clear, *[stray] * 9]).label == "healthy"
    for few in (clear[:1], clear[:3], clear[:1] * 10):
        assert_incomplete(few, "too few")
    for lost in (ERROR, skipped(clear[0])):
        assert_incomplete([*clear, *[lost] * 4], "slices")
    assert_incomplete([replace(each, balance=0.05) for each in clear], "much of one lung")


def test_skipped_slices_do_not_hide_unreadable_files():
    found = judge([*scan(10, -900, shows=lambda _: COVID), *[ERROR] * 10])
    assert found.uncertain_because == ("too many of its files could not be read",)


def clear_record(found):
    record = draft_record(found, prepare(found, CanvasSize(32, 48)), "m", ScreenLimits())
    return showing(record, HEALTHY)


@pytest.mark.parametrize("series", ["covid", "normal", "pneumonia"])
def test_real_series(real_data, series):
    paths = sorted((real_data / "dicom" / "covid-ct-md" / series).iterdir())
    slices = [read_slice(path.read_bytes()) for path in paths]
    records = [clear_record(each) for each in slices]
    assert judge(random.Random(0).sample(records, len(records))).label == "healthy"
    assert judge([replace(each, position=0.0) for each in records]).label == "healthy"
    for part in (records[:14], records[7:], records[5:15], records[:9] + records[11:]):
        assert_incomplete(part)
    for side in (np.s_[:, :256], np.s_[:, 256:]):
        filled = [replace_field(each, grey=each.grey.copy()) for each in slices]
        for each in filled:
            each.grey[side] = np.where(inside_body(each.grey)[side], 228, each.grey[side])
        assert_incomplete([clear_record(each) for each in filled], "much of one lung")


def inside_body(grey):
    solid = grey > 190
    sides = [(solid[::way].cumsum(0) > 3)[::way] for way in (1, -1)]
    sides += [(solid[:, ::way].cumsum(1) > 8)[:, ::way] for way in (1, -1)]
    return np.all(sides, 0)


def test_real_whole_scans_and_healthy_folders_are_complete(real_data):
    studies = defaultdict(list)
    with (real_data / "outside" / "slices.csv").open() as file:
        for row in csv.DictReader(file):
            normal = (row["source"], row["label"]) == ("cc-ccii", "healthy")
            if row["split"] == "train" and (normal or row["position_mm"]):
                found = read_slice((real_data / "outside" / row["path"]).read_bytes())
                position = float(row["position_mm"]) if row["position_mm"] else None
                studies[row["person"]].append(replace(clear_record(found), position=position))
    assert len(studies) == 39
    assert [name for name, records in studies.items() if judge(records).label != "healthy"] == []
