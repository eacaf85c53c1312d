"""What shrinking and compressing do to a picture.

A data set's classes were often saved in different ways. The traces are finer than any lesion, and
a network reads them instead of the lung unless every class has them at random.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.training.augment.draws import Draws
from covidnets.training.augment.planes import blur

# The sizes that pictures are saved at, as shares of the full canvas.
_SIZES = 0.38, 0.45, 0.65, 1
_MOST_BLUR, _MOST_NOISE = 0.9, 11
_BLOCK = 8


def resaved(images: Tensor, chance: float, scale: float, draws: Draws) -> Tensor:
    """`images` is [slices, 1, height, width], at `scale` times the full canvas's size."""
    parts = [
        _at_size(part, min(1, size / scale), replace(draws, images=len(part)))
        for part, size in zip(images.chunk(len(_SIZES)), _SIZES, strict=False)
    ]
    return torch.where(draws.chance(chance), torch.cat(parts).clamp(0, 255), images)


def _at_size(images: Tensor, factor: float, draws: Draws) -> Tensor:
    small = F.interpolate(images, scale_factor=factor, mode="bicubic", antialias=True)
    # Most pictures keep their detail under the new faults, since they may be that small already.
    shrunk = draws.chance(0.35)
    grain = blur(draws.noise(small.shape[2:]), draws.uniform(0, 0.9))
    saved = blur(small, draws.sometimes(_MOST_BLUR) * shrunk)
    saved = saved + grain / grain.std((2, 3), keepdim=True) * draws.sometimes(_MOST_NOISE)
    saved = torch.where(draws.chance(0.5), compressed(saved, draws.uniform(0.2, 1.1)), saved)
    enlarged = F.interpolate(saved - small * ~shrunk, images.shape[2:], mode="bicubic")
    return enlarged + images * ~shrunk


def compressed(images: Tensor, coarseness: Tensor) -> Tensor:
    """JPEG's rounding, on the device. A coarseness of 1 is about quality 50."""
    height, width = images.shape[2:]
    order = torch.arange(_BLOCK, device=images.device)
    waves = F.normalize((order[:, None] * (order + 0.5) * math.pi / _BLOCK).cos())
    steps = coarseness[..., None, None] * (10 + (order[:, None] + order) ** 2).clamp(max=100)
    padded = F.pad(images, [0, -width % _BLOCK, 0, -height % _BLOCK], mode="replicate")
    blocks = padded.unfold(2, _BLOCK, _BLOCK).unfold(3, _BLOCK, _BLOCK)
    blocks = waves.T @ ((waves @ blocks @ waves.T / steps).round() * steps) @ waves
    return blocks.transpose(3, 4).reshape(padded.shape)[..., :height, :width]
