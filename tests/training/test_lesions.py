"""Lesion masks, and what becomes of a clear slice that is given a lesion."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from covidnets.errors import DataError
from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.phantom import draw_hounsfield
from covidnets.scans.slices import lung_window
from covidnets.training.augment.acquisition import Augmentation
from covidnets.training.augment.draws import Draws
from covidnets.training.augment.lesions import Lesions
from covidnets.training.data.examples import load_examples
from covidnets.training.data.slice_table import read_slice_table
from covidnets.training.feed import Feed
from covidnets.training.recipes import RECIPES
from tests.models import CLASSES

CPU = torch.device("cpu")
ILL, CLEAR = 0, 1
STILL = replace(
    RECIPES["default"],
    augmentation=Augmentation(degrees=0, zoom=(1, 1), shift=0),
    scales=(1,),
    epochs=100,
    domes=0,
    consistency=0,
)


@pytest.fixture
def table(tmp_path):
    """One chest with a patch of ground glass in one lung, the same chest clear, and another."""
    clear = draw_hounsfield(0)
    y, x = np.ogrid[:512, :512]
    patch = (np.hypot(y - 290, x - 140) < 35) & (clear < -600)
    scans = {"covid": np.where(patch, -300, clear), "healthy": clear, "other": draw_hounsfield(1)}
    for label, scan in scans.items():
        Image.fromarray(lung_window(scan.astype(np.int16))).save(tmp_path / f"{label}.png")
    Image.fromarray(2 * patch.astype(np.uint8)).save(tmp_path / "patch.png")
    (tmp_path / "slices.csv").write_text(
        "path,person,label,split,shows_disease,Mask\n"
        "covid.png,a,covid,train,yes,patch.png\n"
        "healthy.png,b,healthy,train,,\n"
        "other.png,c,other,train,yes,NA\n"
    )
    return tmp_path / "slices.csv"


def examples_of(table, classes=CLASSES):
    return load_examples(read_slice_table(table), classes, CanvasSize(96, 128), "training")


def pasted(examples, kind, count=48):
    rows = torch.full([count], CLEAR)
    paste = getattr(Lesions.of(examples, CPU), kind)
    found = paste(examples.canvases[rows], rows, Draws(count, torch.Generator().manual_seed(0)))
    return found, found.canvases.float() - examples.canvases[CLEAR]


def test_a_mask_is_cropped_as_its_slice_is(table):
    examples = examples_of(table)
    assert list(examples.lesions) == [ILL]
    added = (examples.canvases[ILL].int() - examples.canvases[CLEAR]).numpy() > 40
    masked = examples.lesions[ILL] > 127
    assert (added & masked).sum() > 0.85 * (added | masked).sum()


@pytest.mark.parametrize("mode", ["P", "RGB", "I;16"])
def test_a_mask_reads_the_same_however_it_is_saved(table, mode):
    expected = examples_of(table).lesions[ILL]
    mask = Image.open(table.with_name("patch.png")).convert(mode)
    if mode == "P":
        mask.putpalette([0, 0, 0, 0, 255, 0, 255, 0, 0])
    mask.save(table.with_name("patch.png"))
    assert (examples_of(table).lesions[ILL] == expected).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "line 2: there is no file 'patch.png'"),
        (lambda path: path.write_text("text"), "cannot use the mask"),
        (lambda path: Image.new("L", (256, 256)).save(path), "must be 512x512 pixels"),
        (lambda path: Image.new("L", (512, 512), 255).save(path), "2 for lesion .* not 255"),
    ],
)
def test_a_wrong_mask_is_refused_with_the_cause(table, spoil, message):
    spoil(table.with_name("patch.png"))
    with pytest.raises(DataError, match=message):
        examples_of(table)


@pytest.mark.parametrize("kind", ["real", "mass", "airless_part"])
def test_a_lesion_only_fills_air_in_the_lungs(table, kind):
    examples = examples_of(table)
    found, added = pasted(examples, kind)
    assert found.shown.float().mean() > 0.5
    assert torch.equal(added.amax((1, 2)) > 0, found.shown)
    assert added.min() == 0
    assert not added[:, examples.canvases[CLEAR] > 240].any(), "bone and blood stay as they are"
    assert not added[:, [0, 0, -1, -1], [0, -1, 0, -1]].any()
    assert ((found.opacity > 0) & (found.opacity < (0.7 if kind == "airless_part" else 0.3)))[
        found.shown
    ].all()


def test_a_real_lesion_keeps_its_place_on_either_side_and_a_solid_one_is_denser(table):
    examples = examples_of(table)
    (found, real), (_, solid) = pasted(examples, "real"), pasted(examples, "mass")
    y, x = np.argwhere(examples.lesions[ILL] > 127).mean(0)
    middles = np.array([np.argwhere(each.numpy() > 10).mean(0) for each in real[found.shown]])
    same, mirrored = (np.hypot(*(middles - place).T) < 20 for place in ((y, x), (y, 128 - x)))
    assert (same ^ mirrored).all()
    assert 0 < same.sum() < len(same)
    assert solid.amax((1, 2)).median() > 1.3 * real.amax((1, 2))[found.shown].median()


def at_the_base(examples):
    """The clear chest, with a heart that fills its front as it does just above the diaphragm."""
    examples.canvases[CLEAR, 6:46, 36:92] = examples.canvases[CLEAR, 30, 66]
    return examples


def test_only_a_basal_slice_gets_a_dome_and_it_stays_healthy(table):
    recipe = replace(STILL, real_lesions=0, masses=1e-9, airless_parts=0, domes=1, epochs=30)
    for examples, basal in ((examples_of(table), False), (at_the_base(examples_of(table)), True)):
        feed, clear = Feed(examples, recipe, 0, CPU), examples.canvases[CLEAR].float().sum()
        batches = [feed.batch(step) for step in range(len(feed))]
        healthy = CLASSES.index("healthy")
        called = torch.cat([images[targets.classes[:, healthy]] for images, targets in batches])
        assert len(called) > 10
        assert (called.sum((1, 2)) > clear + 1000).tolist() == [basal] * len(called)


def test_no_large_lesion_is_centred_where_a_dome_may_be(table):
    def share_in_front(examples):
        found, added = pasted(examples, "airless_part", 200)
        added = added[found.shown]
        return float((added[:, :48].sum((1, 2)) > added[:, 48:].sum((1, 2))).float().mean())

    assert share_in_front(examples_of(table)) > 0.15
    assert share_in_front(at_the_base(examples_of(table))) < 0.02


def test_a_slice_is_called_healthy_exactly_when_it_stays_clear(table):
    examples = examples_of(table)
    examples.targets.taught[:] = 1 / 3
    feed = Feed(examples, STILL, 0, CPU)
    called = []
    for step in range(len(feed)):
        images, targets = feed.batch(step)
        same = torch.stack(
            [
                (each[:, None] - examples.canvases).abs().amax((2, 3)) < 0.1
                for each in (images, images.flip(2))
            ]
        ).any(0)
        assert torch.equal(targets.classes[:, CLASSES.index("healthy")], same[:, CLEAR])
        changed = ~same.any(1)
        assert torch.equal(targets.taught.sum(1) == 0, changed)
        assert (targets.opacity[changed] > 0).all()
        called += targets.classes[changed].int().argmax(1).tolist()
    assert {CLASSES[index] for index in called} == {"covid", "other"}
    torch.testing.assert_close(feed.batch(step).images, images, rtol=0, atol=0)


def test_nothing_is_pasted_without_masks_and_nothing_solid_without_its_class(table):
    examples = examples_of(table)
    assert Lesions.of(replace(examples, lesions={}), CPU) is None
    binary = examples_of(table, CLASSES[:2])
    feed = Feed(binary, replace(STILL, real_lesions=0, masses=0.5, airless_parts=0.4), 0, CPU)
    for step in range(len(feed)):
        assert (feed.batch(step).targets.classes.sum(1) == 1).all()


def test_a_task_without_clear_slices_trains_on_its_own(table):
    examples = examples_of(table, ("covid", "other"))
    assert (Feed(examples, STILL, 0, CPU).batch(0).targets.classes.sum(1) == 1).all()
