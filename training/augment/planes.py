"""Drawing on batches of canvases. Lengths are shares of the canvas's height, from its middle."""

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.training.augment.draws import Draws

_BLUR_RADIUS = 4


def grid(planes: Tensor) -> Tensor:
    """[2, height, width]: each pixel's y and x."""
    height = planes.shape[-2]
    axes = (
        (torch.arange(side, device=planes.device) + 0.5 - side / 2) / height
        for side in planes.shape[-2:]
    )
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def sample(planes: Tensor, at: Tensor) -> Tensor:
    height, width = planes.shape[2:]
    points = torch.stack([at[:, 1] * 2 * height / width, at[:, 0] * 2], -1)
    return F.grid_sample(planes, points, align_corners=False)


def somewhere(weights: Tensor, draws: Draws) -> Tensor:
    """[slices, 2, 1, 1]: a point of each plane, drawn by its weights."""
    totals = weights.flatten(1).float().cumsum(1)
    index = torch.searchsorted(totals, draws.uniform(0, 1)[:, 0, 0] * totals[:, -1:])[:, 0]
    return grid(weights).flatten(1)[:, index].T[..., None, None]


def turned(points: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """How far points lie along a direction, and across it. At an angle of 0 it points down."""
    y, x = points.chunk(2, 1)
    return y * angle.cos() + x * angle.sin(), x * angle.cos() - y * angle.sin()


def blotches(planes: Tensor, size: float, draws: Draws) -> Tensor:
    return draws.noise(planes.shape[-2:], max(1, round(size * planes.shape[-2])))


def bell(squares: Tensor) -> Tensor:
    # Far from its middle, the exponential would fall into numbers that processors are slow at.
    return (-squares.clamp(max=20)).exp()


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian blur with one sigma per image."""
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=images.device)
    taps = (-0.5 * (offsets / sigma.clamp(min=0.01)) ** 2).softmax(-1)
    planes = F.pad(images.transpose(0, 1), [_BLUR_RADIUS] * 4, mode="replicate")
    planes = F.conv2d(planes, taps, groups=len(images))
    return F.conv2d(planes, taps.transpose(2, 3), groups=len(images)).transpose(0, 1)
