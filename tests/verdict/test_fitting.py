from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from covidnets.errors import DataError
from covidnets.verdict.calibration import Calibration
from covidnets.verdict.fitting import Case, fit_rule
from covidnets.verdict.rule import StudyRule
from tests.verdict.studies import CLASSES, ERROR, MODEL, folder, judge, scan


def study(label, rng, lean=(0, 0, 0)):
    """Noisy slices, of which half an ill patient's are clear."""
    shown = np.where(rng.random(16) < 0.5, CLASSES.index(label), 1)
    shares = np.exp(3 * np.eye(3)[shown] + rng.normal(0, 0.8, (16, 3)) + lean)
    return [replace(each, novelty=1.0) for each in folder(shares / shares.sum(1, keepdims=True))]


def cases(people, seed=0, source="", **options):
    rng = np.random.default_rng(seed)
    return [
        Case(study(label, rng, **options), [label], f"{source}{label}{person}", source)
        for label in CLASSES
        for person in range(people)
    ]


def right(studies, rule):
    return np.mean([judge(each.records, rule).label in each.labels for each in studies])


def test_a_fit_corrects_networks_that_lean_towards_a_class():
    fit, new = fit_rule(cases(15, lean=(0, 0, 2)), MODEL), cases(30, 1, lean=(0, 0, 2))
    assert right(new, StudyRule()) < 0.7 < 0.85 < right(new, fit.rule)
    assert fit.figures["studies_right"] / 45 == pytest.approx(right(new, fit.rule), abs=0.12)
    assert np.mean([judge(each.records, fit.rule).label == "uncertain" for each in new]) < 0.1


def test_ill_patients_who_show_nothing_do_not_make_clear_scans_ill():
    rng = np.random.default_rng(3)
    hidden = [Case(study("healthy", rng), ["other"], f"hidden{n}") for n in range(6)]
    clear = [each for each in cases(30, 1) if each.labels == ["healthy"]]
    rule = fit_rule(cases(12) + hidden, MODEL).rule
    assert np.mean([judge(each.records, rule).probabilities["healthy"] for each in clear]) > 0.8


def test_the_figures_are_out_of_sample():
    """Labels that say nothing about the slices cannot be got right."""
    studies = cases(6)
    order = np.random.default_rng(0).permutation(len(studies))
    shuffled = [
        Case(studies[n].records, c.labels, c.person) for n, c in zip(order, studies, strict=True)
    ]
    assert fit_rule(shuffled, MODEL).figures["studies_right"] < len(studies) / 3


def test_a_person_with_many_studies_counts_once():
    studies = [Case(c.records, c.labels, c.person) for c in cases(8)]
    once, often = (fit_rule(each, MODEL).rule for each in (studies, studies + studies[8:9] * 3))
    assert often.bias == pytest.approx(once.bias, abs=0.15)


def test_a_large_source_does_not_outvote_a_small_one():
    small, large = cases(8, 0, "a", lean=(1, 0, -1)), cases(40, 1, "b", lean=(-1, 0, 1))
    apart = fit_rule(small + large, MODEL).rule.bias
    merged = fit_rule([Case(c.records, c.labels, c.person) for c in small + large], MODEL).rule.bias
    assert abs(apart[0] - apart[2]) < abs(merged[0] - merged[2]) / 2


def test_partial_labels_and_studies_without_slices():
    rng = np.random.default_rng(2)
    either = [Case(study(name, rng), CLASSES[1:], f"x{name}", "x") for name in CLASSES[1:]]
    fit = fit_rule([*either, Case([ERROR], ["covid"], "lost"), *cases(8)], MODEL)
    assert fit.held_out_labels[:3] == ("healthy", "other", "uncertain")
    assert fit.figures["studies"] == 27


def test_no_fit_doubts_other_hospitals_or_overlooks_a_certain_focus():
    rule = fit_rule(cases(8, lean=(0, -3, 2)), MODEL).rule
    assert rule.max_novelty >= 2.5
    records = scan(8, shows=lambda mm: (0.98, 0.01, 0.01) if 120 <= mm < 144 else (0, 1, 0))
    assert judge(records, rule).label != "healthy"


def test_signs_of_two_diseases_name_neither_but_a_clear_scan_needs_no_such_choice():
    rule = fit_rule(cases(15), MODEL).rule
    assert rule.min_disease_share == 0.8
    rule = StudyRule(min_disease_share=rule.min_disease_share)
    mixed, plain, clear = (
        judge(folder([shares] * 16), rule)
        for shares in ((0.7, 0.02, 0.28), (0.6, 0.35, 0.05), (0.05, 0.9, 0.05))
    )
    assert mixed.uncertain_because == ("it shows disease, but not clearly which",)
    assert (mixed.label, plain.label, clear.label) == ("uncertain", "covid", "healthy")


@pytest.mark.parametrize("studies", [cases(1), cases(4) * 3, cases(20)[20:]])
def test_too_few_people(studies):
    with pytest.raises(DataError, match="at least 5 people of each class"):
        fit_rule(studies, MODEL)


def test_an_unknown_label():
    with pytest.raises(DataError, match="not among"):
        fit_rule([*cases(5), Case(cases(1)[0].records, ["flu"], "x")], MODEL)


def test_a_calibration_from_release_0_2_opens_whole(tmp_path):
    old = Calibration.load(Path(__file__).with_name("release-0.2.0.calibration"))
    old.save(tmp_path / "again")
    for found in (old, Calibration.load(tmp_path / "again")):
        assert astuple(found.rule)[:6] == (1.5, (0.25, -0.5, 0.25), 0.6, 0.4, 1.75, 0)
        assert found.rule.min_disease_share == 0
        assert (found.screen.lung, found.screen.spine, found.screen.shortfall) == (0.015, 0.8, 2.5)
        assert (found.validation, found.weights) == ({"studies": 25}, ("ab12",))
        assert found.novelty(["ab12"], [np.array([[9, 9, 5, 7]], "f")]) == [2.5]


def test_a_calibration_without_spaces_names_its_weights(tmp_path):
    Calibration(weights=("ab12", "cd34")).save(tmp_path / "site")
    assert Calibration.load(tmp_path / "site") == Calibration(weights=("ab12", "cd34"))
