import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covidnets.protocol import Member, ModelInfo, SliceRecord
from covidnets.verdict.rule import StudyRule, decide

CLASSES = ("covid", "healthy", "other")
COVID, HEALTHY, OTHER = (0.9, 0.05, 0.05), (0.03, 0.9, 0.07), (0.05, 0.05, 0.9)


def verdict(slices, step=2.0, rule=None, classes=CLASSES, second=None, **fields):
    model = ModelInfo("m", 1, "fused-cpu", classes, (64, 96), (Member("a", "a", ""),) * 2, None)
    records = [
        SliceRecord(
            "ok",
            "m",
            member_probabilities=(tuple(shares), second or tuple(shares)),
            position=step and index * step,
            **{name: values[index] for name, values in fields.items()},
        )
        for index, shares in enumerate(slices)
    ]
    return decide(records, model, rule or StudyRule())


@pytest.mark.parametrize(("ill", "label"), [(COVID, "covid"), (OTHER, "other")])
@pytest.mark.parametrize("step", [None, 1.0, 5.0])
def test_disease_in_a_fifth_of_the_slices_decides(ill, label, step):
    found = verdict([HEALTHY] * 100 + [ill] * 40 + [HEALTHY] * 60, step)
    assert found.label == label
    assert all(100 <= row < 140 for row in found.key_slices)


def test_a_few_odd_slices_do_not():
    found = verdict([HEALTHY] * 97 + [COVID] * 3)
    assert found.label == "healthy"
    assert found.key_slices[0] >= 97


def test_slivers_of_lung_do_not():
    assert verdict([COVID] * 25 + [HEALTHY] * 75, lung=[0.03] * 25 + [0.4] * 75).label == "healthy"


def test_the_verdict_does_not_depend_on_slice_thickness():
    rng = np.random.default_rng(0)
    thin = np.array([rng.dirichlet(6 * np.array(each)) for each in [HEALTHY] * 260 + [COVID] * 40])
    found = [
        verdict(thin.reshape(-1, mm, 3).mean(1), float(mm)).probabilities for mm in (1, 2, 5, 10)
    ]
    assert np.ptp([list(each.values()) for each in found], axis=0).max() < 0.02


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.sampled_from([COVID, HEALTHY, OTHER, (0, 1, 0), (1, 0, 0)]), min_size=1, max_size=40
    )
)
def test_probabilities_sum_to_one_and_ignore_direction_and_copies(slices):
    found = verdict(slices).probabilities
    assert sum(found.values()) == pytest.approx(1, abs=1e-5)
    assert verdict(slices[::-1]).probabilities == pytest.approx(found, abs=1e-4)
    assert verdict(slices * 2, None).probabilities == pytest.approx(
        verdict(slices, None).probabilities, abs=1e-5
    )


def test_each_doubt_makes_a_study_uncertain_and_is_named():
    rule = StudyRule(min_confidence=0.45, max_novelty=2)
    cases = {
        "the evidence is weak": verdict([(0.4, 0.3, 0.3)], rule=rule),
        "the networks disagree": verdict([COVID], rule=rule, second=OTHER),
        "the scan is unlike the training data": verdict([COVID], rule=rule, novelty=[3]),
    }
    for doubt, found in cases.items():
        assert (found.label, found.uncertain_because) == ("uncertain", (doubt,))


def test_a_task_without_a_healthy_class_averages():
    found = verdict([(0.9, 0.1), (0.5, 0.5)], classes=("covid", "other"))
    assert found.probabilities == pytest.approx({"covid": 0.7, "other": 0.3})
