import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from covidnets.verdict.rule import StudyRule, decide
from tests.verdict.studies import COVID, HEALTHY, MODEL, OTHER, folder, judge, scan, showing

CERTAIN = (0.98, 0.01, 0.01)


def between(low, high, shares):
    return lambda position: shares if low <= position < high else HEALTHY


@pytest.mark.parametrize(("ill", "label"), [(COVID, "covid"), (OTHER, "other")])
@pytest.mark.parametrize("step", [1, 5])
@pytest.mark.parametrize("fields", [{}, {"position": None}, {"position": 0.0}])
def test_disease_in_a_fifth_of_the_lung_decides(ill, label, step, fields):
    records = scan(step, shows=between(100, 150, ill))
    found = judge([replace(each, **fields) for each in records])
    assert found.label == label
    assert [100 <= records[row].position < 150 for row in found.key_slices] == [True] * 4


@pytest.mark.parametrize(("step", "length"), [(0.6, 18), (1, 24), (5, 15), (8, 24), (12, 36)])
@pytest.mark.parametrize("start", [12, 120, 204])
def test_a_short_run_of_disease_is_not_healthy(step, length, start):
    records = scan(step, shows=between(start, start + length, CERTAIN))
    assert judge(records).label != "healthy"
    assert judge(records, StudyRule(focus_weight=1)).label == "covid"


def test_nor_is_it_without_positions():
    records = scan(8, shows=between(120, 144, CERTAIN))
    assert judge([replace(each, position=0.0) for each in records]).label != "healthy"
    assert judge(folder([HEALTHY] * 35 + [CERTAIN] * 3)).label != "healthy"


@pytest.mark.parametrize("step", [0.6, 2.5, 10])
def test_scattered_false_alarms_leave_a_scan_healthy(step):
    records = scan(step, shows=lambda _: (0.01, 0.97, 0.02))
    records[5::12] = [showing(each, (0.1, 0.2, 0.7)) for each in records[5::12]]
    assert judge(records).label == "healthy"


@pytest.mark.parametrize("step", [0.5, 2, 4, 6])
def test_a_short_finding_weighs_the_same_however_thin_the_slices(step):
    found = judge(scan(step, shows=between(60, 72, OTHER)), StudyRule(focus_weight=1))
    assert found.probabilities["healthy"] == pytest.approx((OTHER[1] + HEALTHY[1]) / 2, abs=0.001)


def test_a_few_odd_slices_do_not_decide_but_are_shown():
    records = scan(2, shows=between(100, 106, COVID))
    found = judge(records)
    assert found.label == "healthy"
    assert 100 <= records[found.key_slices[0]].position < 106


def test_slivers_of_lung_do_not_decide():
    sliver = showing(replace(scan(2, 10, 11)[0], lung=0.012), COVID)
    slivers = [replace(sliver, position=position) for position in range(-50, 4, 2)]
    assert judge([*slivers, *scan(2, 4)]).label == "healthy"


def test_the_verdict_does_not_depend_on_slice_thickness():
    rng = np.random.default_rng(0)
    thin = np.array([rng.dirichlet(6 * np.array(each)) for each in [HEALTHY] * 260 + [COVID] * 40])

    def thick(mm):
        records = folder(thin.reshape(-1, mm, 3).mean(1))
        return [replace(each, position=row * mm) for row, each in enumerate(records)]

    found = [list(judge(thick(mm)).probabilities.values()) for mm in (1, 2, 5, 10)]
    assert np.ptp(found, axis=0).max() < 0.02


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.sampled_from([COVID, HEALTHY, OTHER, (0, 1, 0), (1, 0, 0)]), min_size=1, max_size=25
    )
)
def test_probabilities_sum_to_one_and_ignore_order_and_copies(slices):
    records = scan(10, 5, 10 * len(slices), lambda position: slices[int(position // 10)])
    rule = StudyRule(focus_weight=0.5)
    found = judge(records, rule)
    assert sum(found.probabilities.values()) == pytest.approx(1, abs=1e-5)
    for same in (random.Random(0).sample(records, len(records)), records * 2):
        again = judge(same, rule)
        assert again.probabilities == pytest.approx(found.probabilities, abs=1e-4)
        assert (again.complete, again.length_mm) == (found.complete, found.length_mm)


def test_each_doubt_makes_a_study_uncertain_and_is_named():
    [ill] = folder([COVID])
    cases = {
        "the evidence is weak": showing(ill, (0.4, 0.3, 0.3)),
        "the networks disagree": replace(ill, member_probabilities=(COVID, OTHER)),
        "the scan is unlike the training data": replace(ill, novelty=3),
    }
    for doubt, record in cases.items():
        found = judge([record], StudyRule(min_confidence=0.45, max_novelty=2))
        assert (found.label, found.uncertain_because) == ("uncertain", (doubt,))


@pytest.mark.parametrize(
    ("percent", "label"), [(None, "healthy"), (3, "healthy"), (37, "uncertain")]
)
def test_an_opaque_lung_is_not_healthy_whatever_its_slices_are_called(percent, label):
    found = judge([replace(each, opacity_percent=percent) for each in scan(5)])
    assert found.label == label
    assert found.uncertain_because == ("too much of the lung is opaque",) * (label == "uncertain")


def test_opacity_is_weighted_by_lung():
    small, large = folder([COVID] * 2)
    small = replace(small, lung=0.1, opacity_percent=80)
    assert judge([small, replace(large, lung=0.3, opacity_percent=0)]).opacity_percent == 20
    assert judge([large]).opacity_percent is None


def test_airless_slices_within_the_lungs_count_in_full_towards_opacity():
    records = [replace(each, opacity_percent=90 * (80 < each.position < 130)) for each in scan(5)]
    airless = [replace(each, lung=0.03) if each.opacity_percent else each for each in records]
    assert judge(airless).opacity_percent == pytest.approx(judge(records).opacity_percent, abs=1.5)


def test_a_task_without_a_healthy_class_averages():
    model = replace(MODEL, classes=("covid", "other"))
    found = decide(folder([(0.9, 0.1), (0.5, 0.5)]), model, StudyRule())
    assert found.probabilities == pytest.approx({"covid": 0.7, "other": 0.3})
