"""What a network is shown: sampling, painting, augmentation, and the loss on it."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.screen import Measures
from covidnets.training.augment.abdomens import Abdomens
from covidnets.training.augment.acquisition import Augmentation, augment
from covidnets.training.augment.draws import Draws
from covidnets.training.augment.painting import Painting, paint
from covidnets.training.data.examples import load_examples
from covidnets.training.data.folders import find_folders
from covidnets.training.data.split_file import read_split
from covidnets.training.feed import Batch, Feed
from covidnets.training.loss import loss_of
from covidnets.training.recipes import RECIPES
from tests.models import CLASSES

DEFAULT = RECIPES["default"]
NOTHING = Painting(base=0, apex=0, covid=0, other=0)
COPIES = 12
NO_ABDOMENS = Abdomens(torch.empty(0))


@pytest.fixture(scope="module")
def examples(data):
    entries = read_split(data / "split.csv", find_folders(data))
    return load_examples(entries, CLASSES, CanvasSize(127, 175), "training")


def draws(count):
    return Draws(count, torch.Generator().manual_seed(0))


def painted(examples, classes=CLASSES, abdomens=NO_ABDOMENS, **shares):
    """How much brighter each copy of a healthy slice gets, its labels, and the slice."""
    row = int(examples.healthy.nonzero()[0])
    canvases, boxes = examples.canvases[[row] * COPIES], examples.boxes[[row] * COPIES]
    tissue = torch.full([COPIES], float(examples.measures[row].brightness))
    images, labels = paint(
        canvases, boxes, tissue, abdomens, classes, replace(NOTHING, **shares), draws(COPIES)
    )
    return images - canvases, labels.tolist(), canvases[0]


def test_augmentation_that_changes_nothing_only_mirrors():
    canvases = torch.randint(0, 256, (8, 20, 30), dtype=torch.uint8)
    still = Augmentation(degrees=0, zoom=(1, 1), shift=0)
    images = augment(canvases, torch.tensor([[0, 0, 20, 30]] * 8), still, 1, draws(8))[:, 0]
    same, mirrored = (
        (images - each).abs().amax((1, 2)) < 0.1 for each in (canvases, canvases.flip(2))
    )
    assert (same ^ mirrored).all()
    assert 0 < same.sum() < 8


def test_two_views_show_one_position_and_exactly_one_is_noisy():
    canvases = torch.full((16, 40, 60), 60, dtype=torch.uint8)
    canvases[:, 5:15, 10:20] = 200
    boxes = torch.tensor([[0, 0, 40, 60]] * 16)
    views = augment(canvases, boxes, Augmentation(warp=0.03, trim=0.1), 1, draws(16), twice=True)
    torch.testing.assert_close(views[:, 0], views[:, 1], rtol=0, atol=0.01)
    views = augment(canvases, boxes, Augmentation(noise=20), 1, draws(16), twice=True)
    noisy = views[..., 22:32, 22:38].std((2, 3)) > 0.01
    assert noisy.sum(1).tolist() == [1] * 16
    assert 0 < noisy[:, 0].sum() < 16


@pytest.mark.parametrize(("name", "views"), [("default", [1, 1, 1, 2, 2]), ("paper", [1] * 5)])
def test_only_a_consistent_recipe_shows_slices_twice_and_only_at_full_size(examples, name, views):
    feed = Feed(examples, replace(RECIPES[name], epochs=5, batch_size=24), 0, torch.device("cpu"))
    assert [feed.batch(step).images.shape[1] for step in range(len(feed))] == views


def test_only_a_front_without_lung_or_haze_counts_as_an_abdomen():
    canvases = torch.full((4, 100, 140), 200, dtype=torch.uint8)
    canvases[:, 70:90] = 110  # disease behind the graft does no harm
    canvases[:, 20:28, 90:100] = 40  # nor does gas
    canvases[1, 10:50, 20:60] = 40
    canvases[2, 5:50, 5:15] = 120
    boxes, tissue = torch.tensor([[0, 0, 100, 140]] * 4), torch.tensor([200.0, 200, 200, 0])
    assert len(Abdomens.among(canvases[1:], boxes[1:], tissue[1:]).fronts) == 0
    (front,) = Abdomens.among(canvases, boxes, tissue).fronts
    assert (front.min(), front.median()) == pytest.approx((0.2, 1), abs=0.001)


def test_a_graft_replaces_the_front_only_and_gets_no_lesion(examples):
    # Black, so that all of it would pass for lung.
    abdomens = Abdomens(torch.zeros(1, 1, 8, 8))
    change, labels, canvas = painted(examples, abdomens=abdomens, base=1, covid=1)
    black = canvas + change < 1
    grafted = black[:, 30, 87]
    assert 0 < grafted.sum() < COPIES
    assert black[grafted, 20:45, 30:145].all()
    assert not black[grafted, 90:, 30:145].any()
    assert 0 in torch.tensor(labels)[grafted]


def test_a_graft_is_any_abdomen_the_right_way_up_at_the_slices_brightness(examples):
    fronts = torch.ones(2, 1, 8, 8)
    fronts[0, :, :4, :4], fronts[1, :, :4, :4] = 0.1, 0.3
    change, _, canvas = painted(examples, abdomens=Abdomens(fronts), base=1)
    images = (canvas + change) / examples.measures[int(examples.healthy.nonzero()[0])].brightness
    corner, beside, behind = (images[:, y, x] for y, x in ((15, 60), (15, 115), (52, 60)))
    grafts = [(corner - level).abs() < 0.005 for level in (0.1, 0.3)]
    assert [each.any() for each in grafts] == [True, True]
    assert (torch.stack([beside, behind])[:, grafts[0] | grafts[1]] - 1).abs().max() < 0.01


def test_ill_patients_abdomens_reach_the_batch_labelled_healthy(examples):
    canvases = torch.full_like(examples.canvases, 10)
    canvases[~examples.healthy] = 255
    measures = (Measures(brightness=100),) * len(canvases)
    examples = replace(examples, canvases=canvases, measures=measures)
    recipe = replace(DEFAULT, augmentation=Augmentation(), painting=replace(NOTHING, base=1))
    batch = Feed(examples, recipe, 0, torch.device("cpu")).batch(0)
    assert batch.images[batch.labels == 1].max() > 250


@pytest.mark.parametrize("disease", ["covid", "other"])
def test_every_slice_relabelled_as_ill_shows_a_lesion_in_the_lung(examples, disease):
    change, labels, canvas = painted(examples, **{disease: 1})
    assert labels == [CLASSES.index(disease)] * COPIES
    assert change.min() >= 0
    assert ((change > 10) & (canvas < 100)).sum((1, 2)).min() >= 15


@pytest.mark.parametrize("level", ["base", "apex"])
def test_another_level_has_less_lung_and_stays_healthy(examples, level):
    change, labels, canvas = painted(examples, **{level: 1})
    assert labels == [1] * COPIES
    left = (canvas + change < 100).sum((1, 2)) / (canvas < 100).sum()
    assert 0 < left.min() < left.median() < 0.8


def test_only_the_tasks_own_diseases_are_painted(examples):
    change, labels, _ = painted(examples, ("healthy", "other"), covid=1)
    assert (labels, change.abs().max()) == ([0] * COPIES, 0)


def test_a_slice_without_lung_gets_no_lesion():
    solid, box = torch.full((2, 64, 96), 220), torch.tensor([[0, 0, 64, 96]] * 2)
    shares = replace(NOTHING, covid=1)
    images, labels = paint(
        solid, box, torch.full([2], 220.0), NO_ABDOMENS, CLASSES, shares, draws(2)
    )
    assert (labels.tolist(), (images == 220).all()) == ([1, 1], True)


def test_lesions_keep_to_the_size_of_the_chest_on_a_tall_canvas(data, examples):
    entries = read_split(data / "split.csv", find_folders(data))
    tall = load_examples(entries[4:5], ["healthy"], CanvasSize(700, 175), "training")
    usual, found = ((painted(each, covid=1)[0] > 10).sum() for each in (examples, tall))
    assert 0.5 < found / usual < 2


@pytest.mark.parametrize("lacking", ["a disease to paint", "lungs"])
def test_nothing_is_painted_without(examples, lacking):
    if lacking == "lungs":
        examples = replace(examples, measures=(Measures(),) * len(examples.labels))
        plain = replace(DEFAULT, painting=None)
    else:
        examples = replace(examples, classes=("fibrosis", "healthy", "pneumonia"))
        plain = replace(DEFAULT, painting=None, healthy_weight=1)
    batches = [Feed(examples, each, 0, torch.device("cpu")).batch(0) for each in (DEFAULT, plain)]
    torch.testing.assert_close(*batches, rtol=0, atol=0)


def test_painting_relabels_healthy_slices_in_the_batch_only(examples):
    recipe = replace(DEFAULT, epochs=2, painting=replace(NOTHING, covid=1))
    feed, before = Feed(examples, recipe, 0, torch.device("cpu")), examples.labels.clone()
    first, again = feed.batch(1), feed.batch(1)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert set(first.labels[~first.from_ill].tolist()) == {0}
    assert set(first.labels[first.from_ill].tolist()) == {0, 2}
    assert torch.equal(examples.labels, before)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("epochs", "steps"), [(0.01, 1), (0.5, 3), (2.5, 15)])
def test_part_of_an_epoch_is_that_share_of_its_steps(examples, name, epochs, steps):
    recipe = replace(RECIPES[name], epochs=epochs, batch_size=4)
    assert len(Feed(examples, recipe, 0, torch.device("cpu"))) == steps


def test_only_an_ill_patients_slice_is_forgiven_for_looking_healthy():
    logits, covid = torch.tensor([[[0.1, 0.8, 0.1]]]).log(), torch.tensor([0])

    def loss(from_ill, **settings):
        batch = Batch(None, covid, torch.tensor([from_ill]))
        return loss_of(logits, batch, CLASSES, replace(DEFAULT, **settings))

    plain = F.cross_entropy(logits[0], covid, label_smoothing=DEFAULT.label_smoothing)
    assert loss(False) == pytest.approx(plain)
    assert loss(True, clear_share=0) == pytest.approx(plain)
    assert (-loss(True, clear_share=0.25, label_smoothing=0)).exp() == pytest.approx(0.3)


def test_views_that_disagree_cost_their_divergence_both_ways():
    views = torch.tensor([[0.7, 0.2, 0.1], [0.2, 0.5, 0.3]]).log()
    batch = Batch(None, torch.tensor([0]), torch.tensor([False]))
    without, weighted = (
        loss_of(
            views[None], batch, CLASSES, replace(DEFAULT, consistency=weight, label_smoothing=0)
        )
        for weight in (0, 2)
    )
    assert without == pytest.approx(F.nll_loss(views, torch.tensor([0, 0])))
    both_ways = F.kl_div(views, views.flip(0), reduction="sum", log_target=True)
    assert weighted - without == pytest.approx(2 * both_ways)
