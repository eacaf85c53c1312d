import numpy as np
import pytest
from sklearn import metrics as sk

from covidnets.training.evaluation.calibrate import fit_space
from covidnets.training.evaluation.metrics import (
    NO_ANSWER,
    Answers,
    confusion,
    headline,
    intervals,
    per_class,
)
from covidnets.training.evaluation.shortcuts import guess_from_size


def answers(classes, count=300):
    rng = np.random.default_rng(classes)
    truth = rng.integers(classes, size=count)
    # Rounded, so that scores tie.
    scores = (rng.dirichlet(np.ones(classes), count) + 0.3 * np.eye(classes)[truth]).round(1)
    return Answers(truth, scores.argmax(1), scores / 1.3, np.arange(count) // 10)


@pytest.mark.parametrize("classes", [2, 3])
def test_metrics_agree_with_scikit_learn(classes):
    given = answers(classes)
    truth, predicted, found = given.truth, given.predicted, per_class(given)
    expected = dict(
        zip(
            ("precision", "sensitivity", "f1"),
            sk.precision_recall_fscore_support(truth, predicted, average=None),
            strict=False,
        )
    )
    expected["specificity"] = [sk.recall_score(truth != c, predicted != c) for c in range(classes)]
    expected["auc"] = [
        sk.roc_auc_score(truth == c, given.probabilities[:, c]) for c in range(classes)
    ]
    for name, values in expected.items():
        assert found[name] == pytest.approx(values)
        assert headline(given)[name] == pytest.approx(np.mean(values))
    assert headline(given)["accuracy"] == sk.accuracy_score(truth, predicted)
    np.testing.assert_array_equal(confusion(given)[:, :-1], sk.confusion_matrix(truth, predicted))


def test_no_answer_counts_as_wrong_and_calibration_is_the_gap():
    shares = np.array([[0.9, 0.1], [0.5, 0.5], [0.1, 0.9], [0.3, 0.7]])
    found = headline(
        Answers(np.array([0, 0, 1, 1]), np.array([0, NO_ANSWER, 1, 1]), shares, np.arange(4))
    )
    assert [found[name] for name in ("accuracy", "sensitivity", "specificity")] == [0.75] * 3
    assert found["calibration_error"] == pytest.approx(0.5 / 3)


def test_intervals_resample_people_not_slices():
    few = answers(3, 60)
    copied = few[np.repeat(np.arange(60), 5)]
    assert intervals(copied)["accuracy"] == pytest.approx(intervals(few)["accuracy"])
    low, high = intervals(few)["accuracy"]
    assert low < headline(few)["accuracy"] < high


def test_the_size_baseline_finds_a_planted_shortcut_but_not_a_persons_own_slices():
    people = np.arange(400) // 20
    labels = people % 2
    assert (guess_from_size(np.c_[300 + 99 * labels, people], labels, people, 400) == labels).all()
    assert (guess_from_size(np.c_[people, people], labels, people, 400) == labels).mean() < 0.5


def test_novelty_is_about_one_for_new_people_and_high_for_other_features():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(8, 128))
    features = (rng.normal(size=(300, 8)) @ basis + 0.2 * rng.normal(size=(300, 128))).astype("f")
    space, _ = fit_space(features[:200], np.arange(200) // 10)
    assert space.novelty(features[200:]).mean() == pytest.approx(1, abs=0.1)
    assert space.novelty(rng.permuted(features[200:], axis=1)).min() > 3
