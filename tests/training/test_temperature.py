from types import SimpleNamespace

import pytest
import torch

from covidnets.training import scoring
from covidnets.training.evaluation.temperature import fit_temperature


class Told(torch.nn.Module):
    """A network whose logits are the first row of its canvas, plus a bias."""

    def __init__(self):
        super().__init__()
        self.classifier = torch.nn.Linear(2, 2)
        self.classifier.load_state_dict({"weight": torch.eye(2), "bias": torch.tensor([0.5, 0])})
        self.opacity = None


@pytest.fixture(autouse=True)
def _features_are_the_first_row(monkeypatch):
    monkeypatch.setattr(scoring, "quick_features", lambda _, canvases: canvases[:, 0])


def confidence_after(margin, right, people):
    canvases, network = torch.tensor([[[margin - 0.5, 0.0]]] * 200), Told()
    labels = (torch.arange(200) >= 200 * right).long()
    validation = SimpleNamespace(
        canvases=canvases,
        classes=("covid", "other"),
        targets=SimpleNamespace(classes=torch.eye(2).bool()[labels]),
        people=torch.arange(200) % people,
    )
    fit_temperature(network, validation)
    return scoring.score(network, canvases[:1])[0][0, 0]


@pytest.mark.parametrize("margin", [0.7, 4])
def test_a_timid_or_a_bold_network_becomes_as_sure_as_it_is_right(margin):
    assert confidence_after(margin, right=0.8, people=200) == pytest.approx(0.8, abs=0.01)


def test_a_few_easy_people_do_not_make_a_network_certain():
    assert 0.74 < confidence_after(1, right=1, people=3) < 0.9
