"""The faults of small, lossy files, as augmentation."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from covidnets.imaging.phantom import draw_phantom
from covidnets.training.augment.draws import Draws
from covidnets.training.augment.storage import compressed, resaved

GREY = draw_phantom(1)[::2, ::2][:253, :245]


def copies(count):
    return torch.tensor(GREY).float().expand(count, 1, -1, -1)


def test_compression_errs_as_a_real_jpeg_file_does():
    file = io.BytesIO()
    Image.fromarray(GREY).save(file, "JPEG", quality=50)
    real = np.asarray(Image.open(file), float) - GREY
    ours = compressed(copies(1), torch.ones(1, 1, 1, 1))[0, 0].clamp(0, 255).numpy() - GREY
    assert ours.std() == pytest.approx(real.std(), rel=0.2)
    assert np.corrcoef(ours.ravel(), real.ravel())[0, 1] > 0.5


@pytest.mark.parametrize("count", [3, 5, 40])
def test_resaving_changes_the_texture_and_keeps_the_anatomy(count):
    images = copies(count)
    change = resaved(images, 1, 1, Draws(count, torch.Generator().manual_seed(0))) - images
    assert change.std((1, 2, 3)).max() > 3
    assert torch.nn.functional.avg_pool2d(change, 16).abs().mean((1, 2, 3)).max() < 4


def test_some_slices_are_left_as_they_are():
    images = copies(80)
    found = resaved(images, 0.5, 1, Draws(80, torch.Generator().manual_seed(0)))
    assert 28 < (found == images).flatten(1).all(1).sum() < 56
