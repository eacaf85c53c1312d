"""Batched augmentation in torch, so that the same code runs on the CPU and on a GPU."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.imaging.canvas import PADDING

_BLUR_RADIUS = 3


@dataclass(frozen=True)
class Augmentation:
    """The widest change of each kind. Lengths are shares of the canvas, levels are grey levels."""

    degrees: float = 10
    zoom: tuple[float, float] = (0.9, 1.1)
    shift: float = 0.03
    stretch: float = 0
    # Cutting into each edge hides the crop's shape, which differs between screenshot tools.
    trim: float = 0
    black_level: tuple[float, float] = (0, 0)
    white_level: tuple[float, float] = (255, 255)
    gamma: float = 1
    blur: float = 0
    sharpen: float = 0
    noise: float = 0


def augment(
    canvases: Tensor, boxes: Tensor, settings: Augmentation, scale: float, rng: torch.Generator
) -> Tensor:
    """Vary uint8 canvases, whose slices lie in `boxes`, and resize them by `scale`."""

    def uniform(low: float, high: float) -> Tensor:
        draws = torch.rand(len(canvases), 1, 1, 1, generator=rng, device=canvases.device)
        return low + (high - low) * draws

    def sometimes(high: float) -> Tensor:
        return uniform(-high, high).clamp(min=0)

    images: Tensor = canvases.unsqueeze(1).float()
    inside = _box_masks(images, boxes, [sometimes(settings.trim) for _ in range(4)])

    # Another dose: noise comes before the reconstruction kernel, which gives it its grain.
    grain = torch.randn(images.shape, generator=rng, device=images.device)
    images = images + _blur(grain, uniform(0, 0.8)) * sometimes(settings.noise)
    # Another kernel: -1 is the blurred image, and positive amounts are unsharp masking.
    amount = torch.where(uniform(0, 1) < 0.5, -1, sometimes(settings.sharpen))
    images = images + amount * (images - _blur(images, uniform(0, settings.blur)))
    # Another window.
    black, white = uniform(*settings.black_level), uniform(*settings.white_level)
    gamma = settings.gamma ** uniform(-1, 1)
    images = 255 * ((images - black) / (white - black)).clamp(0, 1) ** gamma

    # Another patient position and crop.
    height, width = images.shape[2:]
    angle = uniform(-1, 1) * math.radians(settings.degrees)
    zoom, stretch = uniform(*settings.zoom), (1 + settings.stretch) ** uniform(-1, 1)
    across, down = torch.where(uniform(0, 1) < 0.5, -1, 1) * stretch / zoom, 1 / (stretch * zoom)
    shift_x, shift_y = (2 * uniform(-settings.shift, settings.shift) for _ in range(2))
    rows = [
        *(angle.cos() * across, -angle.sin() * down * height / width, shift_x),
        *(angle.sin() * across * width / height, angle.cos() * down, shift_y),
    ]
    grid = F.affine_grid(torch.cat(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    images = F.grid_sample((images - PADDING) * inside, grid, "bicubic", align_corners=False)
    if scale != 1:
        images = F.interpolate(images, scale_factor=scale, mode="bilinear", antialias=True)
    return torch.clamp(images + PADDING, 0, 255).squeeze(1)


def _box_masks(images: Tensor, boxes: Tensor, trims: list[Tensor]) -> Tensor:
    top, left, height, width = boxes.T.reshape(4, -1, 1, 1, 1)
    y = (torch.arange(images.shape[2], device=images.device).view(-1, 1) - top) / height
    x = (torch.arange(images.shape[3], device=images.device) - left) / width
    return torch.logical_and(
        (y >= trims[0]) & (y < 1 - trims[1]), (x >= trims[2]) & (x < 1 - trims[3])
    )


def _blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian blur with one sigma per image."""
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=images.device)
    taps = (-0.5 * (offsets / sigma.clamp(min=0.01)) ** 2).softmax(-1)
    planes = F.pad(images.transpose(0, 1), [_BLUR_RADIUS] * 4, mode="replicate")
    planes = F.conv2d(planes, taps, groups=len(images))
    return F.conv2d(planes, taps.transpose(2, 3), groups=len(images)).transpose(0, 1)
