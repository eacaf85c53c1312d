"""Batched augmentation in torch, so that the same code runs on the CPU and on a GPU."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.imaging.canvas import PADDING
from covidnets.training.augment.draws import Draws
from covidnets.training.augment.planes import blur
from covidnets.training.augment.storage import resaved

# What lung windows make of air and of soft tissue, which some push past white.
_AIR, _TISSUE = (0, 85), (200, 285)
# A crop's width over its height, from pictures squashed into a square to broad chests.
_ASPECTS = (0.9, 1.6)
_MOST_RESHAPING = 1.5


@dataclass(frozen=True)
class Augmentation:
    """The widest change of each kind. Lengths are shares of the canvas, levels are grey levels."""

    degrees: float = 10
    zoom: tuple[float, float] = (0.9, 1.1)
    shift: float = 0.03
    stretch: float = 0
    # The chances of drawing the crop's shape and the window afresh, since both name a source.
    reshape: float = 0
    rewindow: float = 0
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
    # The chance of the faults of a small, lossy file.
    resave: float = 0


def augment(
    canvases: Tensor, boxes: Tensor, settings: Augmentation, scale: float, draws: Draws
) -> Tensor:
    """Vary canvases, whose slices lie in `boxes`, and resize them by `scale`."""
    images = resized(canvases, scale).unsqueeze(1)
    shares = boxes / torch.tensor(canvases.shape[1:] * 2).to(boxes.device, non_blocking=True)
    top, left, height, width = shares.T.reshape(4, -1, 1, 1, 1)
    y = (_centres(images, 2).view(-1, 1) - top) / height
    x = (_centres(images, 3) - left) / width
    above, below, before, after = (draws.sometimes(settings.trim) for _ in range(4))
    inside = (y >= above) & (y < 1 - below) & (x >= before) & (x < 1 - after)
    images = _rescanned(images, settings, scale, draws)
    if settings.resave:
        images = resaved(images, settings.resave, scale, draws)
    images = _moved((images - PADDING) * inside, height, width, settings, draws)
    return torch.clamp(images[:, 0] + PADDING, 0, 255)


def resized(canvases: Tensor, scale: float) -> Tensor:
    if scale == 1:
        return canvases.float()
    images = canvases.float().unsqueeze(1)
    return F.interpolate(images, scale_factor=scale, mode="bilinear", antialias=True)[:, 0]


def _centres(images: Tensor, axis: int) -> Tensor:
    return (torch.arange(images.shape[axis], device=images.device) + 0.5) / images.shape[axis]


def _rescanned(images: Tensor, settings: Augmentation, scale: float, draws: Draws) -> Tensor:
    """The same anatomy with another dose, reconstruction kernel, slice thickness and window."""
    air, tissue = _levels(images)
    # Noise comes before the kernel, which gives it part of its grain.
    grain = blur(draws.noise(images.shape[2:]), draws.uniform(0, scale))
    noise = draws.sometimes(settings.noise * scale**0.5)
    images = images + grain / grain.std((2, 3), keepdim=True) * noise
    # -1 is the blurred image, and positive amounts are unsharp masking.
    amount = torch.where(draws.chance(0.4), -1, draws.sometimes(settings.sharpen))
    images = images + amount * (images - blur(images, draws.uniform(0, settings.blur * scale)))
    # Thicker slices show fainter vessels.
    coarse = F.interpolate(images, scale_factor=0.1, mode="area")
    around = F.interpolate(coarse, images.shape[2:], mode="bilinear")
    images = images + settings.local_contrast * draws.uniform(-1, 1) * (images - around)
    rewindowed = draws.uniform(*_AIR).lerp(draws.uniform(*_TISSUE), (images - air) / (tissue - air))
    images = torch.where(draws.chance(settings.rewindow), rewindowed, images)
    black, white = draws.uniform(*settings.black_level), draws.uniform(*settings.white_level)
    gamma: Tensor = settings.gamma ** draws.uniform(-1, 1)
    return 255 * ((images - black) / (white - black)).clamp(0, 1) ** gamma


def _levels(images: Tensor) -> tuple[Tensor, Tensor]:
    """The grey levels of air and soft tissue, away from the corners, which scanners fill."""
    height, width = images.shape[2:]
    middle = images[..., height // 6 : -height // 6 : 3, width // 4 : -width // 4 : 3]
    ordered = middle.flatten(1).sort().values[:, :, None, None, None]
    air, tissue = (ordered[:, int(share * ordered.shape[1])] for share in (0.02, 0.9))
    return air.clamp(max=_AIR[1]), tissue.clamp(min=_TISSUE[0])


def _moved(
    images: Tensor, high: Tensor, wide: Tensor, settings: Augmentation, draws: Draws
) -> Tensor:
    """Another build, position and crop. The slice fills the shares `high` and `wide` of it."""
    height, width = images.shape[2:]
    aspect = draws.scale(*_ASPECTS)
    wider = (aspect * high * height / (wide * width)).clamp(1 / _MOST_RESHAPING, _MOST_RESHAPING)
    wider = torch.where(draws.chance(settings.reshape), wider, 1)
    wider = wider * (1 + settings.stretch) ** draws.uniform(-1, 1)
    # Whatever its new shape, the slice is first scaled to fit, as the server would.
    down = torch.maximum(high, wide * wider) / draws.uniform(*settings.zoom)
    across = torch.where(draws.chance(0.5), -1, 1) * down / wider
    angle = draws.uniform(-1, 1) * math.radians(settings.degrees)
    shift_x, shift_y = (2 * draws.uniform(-settings.shift, settings.shift) for _ in range(2))
    rows = [
        *(angle.cos() * across, -angle.sin() * across.abs() * height / width, shift_x),
        *(angle.sin() * across.sign() * down * width / height, angle.cos() * down, shift_y),
    ]
    grid = F.affine_grid(torch.cat(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    bends = draws.noise((height, width), height // 3, 2) * 2 * draws.sometimes(settings.warp)
    return F.grid_sample(images, grid + bends.movedim(1, -1), "bicubic", align_corners=False)
