"""Batched augmentation in torch, so that the same code runs on the CPU and on a GPU."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.imaging.canvas import PADDING
from covidnets.training.augment.draws import Draws

_BLUR_RADIUS = 3


@dataclass(frozen=True)
class Augmentation:
    """The widest change of each kind. Lengths are shares of the canvas, levels are grey levels."""

    degrees: float = 10
    zoom: tuple[float, float] = (0.9, 1.1)
    shift: float = 0.03
    stretch: float = 0
    warp: float = 0
    # Cutting into each edge hides the crop's shape, which differs between screenshot tools.
    trim: float = 0
    black_level: tuple[float, float] = (0, 0)
    white_level: tuple[float, float] = (255, 255)
    gamma: float = 1
    blur: float = 0
    sharpen: float = 0
    noise: float = 0
    local_contrast: float = 0


def augment(
    canvases: Tensor,
    boxes: Tensor,
    settings: Augmentation,
    scale: float,
    draws: Draws,
    twice: bool = False,
) -> Tensor:
    """Vary canvases, whose slices lie in `boxes`, and resize them by `scale`.

    Gives [slices, views, height, width]. Two views show one position from unlike scanners.
    """
    images = canvases.unsqueeze(1).float()
    y, x = box_coordinates(images, boxes)
    top, bottom, left, right = (draws.sometimes(settings.trim) for _ in range(4))
    inside = (y >= top) & (y < 1 - bottom) & (x >= left) & (x < 1 - right)
    scanners = [draws, draws.opposite()] if twice else [draws]
    images = torch.cat([_rescanned(images, settings, scanner) for scanner in scanners], 1)
    images = _moved((images - PADDING) * inside, settings, draws)
    if scale != 1:
        images = F.interpolate(images, scale_factor=scale, mode="bilinear", antialias=True)
    return torch.clamp(images + PADDING, 0, 255)


def box_coordinates(images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's and each column's place in its slice, from 0 at one edge to 1 at the other."""
    top, left, height, width = boxes.T.reshape(4, -1, 1, 1, 1)
    y = (torch.arange(images.shape[2], device=images.device).view(-1, 1) - top) / height
    x = (torch.arange(images.shape[3], device=images.device) - left) / width
    return y, x


def _rescanned(images: Tensor, settings: Augmentation, draws: Draws) -> Tensor:
    """The same anatomy with another dose, reconstruction kernel, slice thickness and window."""
    # Noise comes before the kernel, which gives it part of its grain.
    grain = _blur(draws.noise(images.shape[2:]), draws.uniform(0, 1))
    images = images + grain / grain.std((2, 3), keepdim=True) * draws.sometimes(settings.noise)
    # -1 is the blurred image, and positive amounts are unsharp masking.
    amount = torch.where(draws.chance(0.4), -1, draws.sometimes(settings.sharpen))
    images = images + amount * (images - _blur(images, draws.uniform(0, settings.blur)))
    # Thicker slices show fainter vessels.
    coarse = F.interpolate(images, scale_factor=0.1, mode="area")
    around = F.interpolate(coarse, images.shape[2:], mode="bilinear")
    images = images + settings.local_contrast * draws.uniform(-1, 1) * (images - around)
    black, white = draws.uniform(*settings.black_level), draws.uniform(*settings.white_level)
    gamma: Tensor = settings.gamma ** draws.uniform(-1, 1)
    return 255 * ((images - black) / (white - black)).clamp(0, 1) ** gamma


def _moved(images: Tensor, settings: Augmentation, draws: Draws) -> Tensor:
    """Another build, position and crop."""
    height, width = images.shape[2:]
    angle = draws.uniform(-1, 1) * math.radians(settings.degrees)
    zoom, stretch = draws.uniform(*settings.zoom), (1 + settings.stretch) ** draws.uniform(-1, 1)
    across, down = torch.where(draws.chance(0.5), -1, 1) * stretch / zoom, 1 / (stretch * zoom)
    shift_x, shift_y = (2 * draws.uniform(-settings.shift, settings.shift) for _ in range(2))
    rows = [
        *(angle.cos() * across, -angle.sin() * down * height / width, shift_x),
        *(angle.sin() * across * width / height, angle.cos() * down, shift_y),
    ]
    grid = F.affine_grid(torch.cat(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    bends = draws.noise((height, width), height // 3, 2) * 2 * draws.sometimes(settings.warp)
    return F.grid_sample(images, grid + bends.movedim(1, -1), "bicubic", align_corners=False)


def _blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian blur with one sigma per image."""
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=images.device)
    taps = (-0.5 * (offsets / sigma.clamp(min=0.01)) ** 2).softmax(-1)
    planes = F.pad(images.transpose(0, 1), [_BLUR_RADIUS] * 4, mode="replicate")
    planes = F.conv2d(planes, taps, groups=len(images))
    return F.conv2d(planes, taps.transpose(2, 3), groups=len(images)).transpose(0, 1)
