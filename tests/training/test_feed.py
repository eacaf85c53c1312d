"""What a network is shown: sampling and augmentation."""

from dataclasses import replace

import pytest
import torch

from covidnets.imaging.canvas import PADDING, CanvasSize
from covidnets.training.augment.acquisition import Augmentation, augment
from covidnets.training.augment.draws import Draws
from covidnets.training.data.examples import load_examples
from covidnets.training.data.folders import find_folders
from covidnets.training.data.split_file import read_split
from covidnets.training.feed import Feed
from covidnets.training.recipes import RECIPES
from tests.models import CLASSES

STILL = Augmentation(degrees=0, zoom=(1, 1), shift=0)


@pytest.fixture(scope="module")
def examples(data):
    entries = read_split(data / "split.csv", find_folders(data))
    return load_examples(entries, CLASSES, CanvasSize(64, 96), "training")


def draws(count):
    return Draws(count, torch.Generator().manual_seed(0))


def feed(examples, name="default", **settings):
    return Feed(examples, replace(RECIPES[name], **settings), 0, torch.device("cpu"))


def test_augmentation_that_changes_nothing_only_mirrors():
    canvases = torch.randint(0, 256, (8, 20, 30), dtype=torch.uint8)
    images = augment(canvases, torch.tensor([[0, 0, 20, 30]] * 8), STILL, 1, draws(8))
    same, mirrored = (
        (images - each).abs().amax((1, 2)) < 0.1 for each in (canvases, canvases.flip(2))
    )
    assert (same ^ mirrored).all()
    assert 0 < same.sum() < 8


def test_a_reshaped_slice_still_fits_the_canvas():
    canvases = torch.full((32, 60, 80), PADDING, dtype=torch.uint8)
    canvases[:, :, 10:70] = 250
    boxes = torch.tensor([[0, 10, 60, 60]] * 32)
    inside = augment(canvases, boxes, replace(STILL, reshape=1), 1, draws(32)) > 180
    height, width = inside.any(2).sum(1), inside.any(1).sum(1)
    assert ((height == 60) | (width == 80)).all()
    assert 0.85 < (width / height).min() < 1 < 1.4 < (width / height).max() < 1.55


def test_a_new_window_hides_the_old_one():
    lungs = torch.zeros(16, 60, 80, dtype=torch.bool)
    lungs[:, 20:40, 25:40] = True
    boxes, settings = torch.tensor([[0, 0, 60, 80]] * 16), replace(STILL, rewindow=1)
    dark, pale = (
        augment(torch.where(lungs, air, tissue), boxes, settings, 1, draws(16))
        for air, tissue in ((0, 255), (64, 230))
    )
    torch.testing.assert_close(dark, pale, rtol=0, atol=0.01)
    assert dark.amin((1, 2)).std() > 10


def test_a_batch_depends_on_its_step_alone(examples):
    batches = feed(examples)
    first, other, again = batches.batch(1), batches.batch(2), batches.batch(1)
    torch.testing.assert_close(first, again, rtol=0, atol=0, equal_nan=True)
    assert not torch.equal(first.images, other.images)


def test_both_views_show_the_same_slices_varied_apart(examples):
    images, targets = feed(examples, augmentation=replace(STILL, noise=9), scales=(1,)).batch(0)
    first, second = images.split(len(targets.classes))
    assert not torch.equal(first, second)
    # Sums over rows do not change with mirroring.
    assert (first - second).mean(2).abs().max() < 10 < (first - second.roll(2, 0)).mean(2).max()
    assert len(feed(examples, "paper").batch(0).images) == len(examples)


def test_unmarked_slices_of_ill_patients_come_in_bags_of_one_patient(examples):
    targets = feed(examples).batch(0).targets
    assert torch.equal(targets.bags < 0, targets.classes[:, CLASSES.index("healthy")])
    bags, counts = targets.bags.unique_consecutive(return_counts=True)
    whole = counts[:-1][bags[:-1] >= 0]
    assert len(whole) > 1
    assert (whole % 2 == 0).all()


def test_a_rare_class_is_drawn_as_often_as_a_common_one(examples):
    answers = torch.eye(3).bool()[[0] * 20 + [1] * 2 + [2] * 2]
    examples = replace(examples, targets=examples.targets._replace(classes=answers))
    batches = feed(examples, epochs=40, bag_size=1, augmentation=STILL, scales=(0.5,))
    drawn = torch.cat([batches.batch(step).targets.classes for step in range(len(batches))])
    assert drawn.float().mean(0).tolist() == pytest.approx([1 / 3] * 3, abs=0.05)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("epochs", "steps"), [(0.01, 1), (0.5, 3), (2.5, 15)])
def test_part_of_an_epoch_is_that_share_of_its_steps(examples, name, epochs, steps):
    assert len(feed(examples, name, epochs=epochs, batch_size=4)) == steps
