import pytest

from covidnets.training.paper.report import _claim

COSTS = {"ours": {"parameters": 1, "latency_ms": 1}, "theirs": {"parameters": 2, "latency_ms": 2}}


def scored(accuracy):
    interval = accuracy - 0.03, accuracy + 0.03
    return {"slices": {"accuracy": accuracy, "intervals": {"accuracy": interval}}}


@pytest.mark.parametrize(
    ("accuracies", "verdict"),
    [([0.9, 0.88], "holds."), ([0.9, 0.82], "is not shown"), ([0.9, 0.79], "does not hold.")],
)
def test_a_lead_counts_only_if_it_is_clear_on_every_task(accuracies, verdict):
    results = {str(each): {"ours": scored(each), "theirs": scored(0.8)} for each in accuracies}
    assert f"claim {verdict}" in _claim("ours", "theirs", results, COSTS)
