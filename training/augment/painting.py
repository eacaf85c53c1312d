"""Making the slices that a data set lacks, by painting on its healthy ones.

People who pick slices by hand take the top and the base of the lungs only when they show disease,
and each patient has one label. A network then learns the level and the patient. Painting gives it
healthy slices of every level, and the same chest both with and without disease.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.imaging.canvas import CanvasSize
from covidnets.training.augment.abdomens import FRONT, Abdomens
from covidnets.training.augment.acquisition import box_coordinates
from covidnets.training.augment.draws import Draws
from covidnets.verdict.rule import HEALTHY

COVID, OTHER = "covid", "other"
_FOCI = 5
# Of the painted bases, this share gets a real abdomen.
_GRAFTED = 0.6
# Lesions are placed on a grid of this many pixels.
_CELL = 4
_ASPECT = CanvasSize().width / CanvasSize().height


@dataclass(frozen=True)
class Painting:
    """The share of healthy slices that gets each change."""

    base: float
    apex: float
    covid: float
    other: float


def paint(
    canvases: Tensor,
    boxes: Tensor,
    tissue: Tensor,
    abdomens: Abdomens,
    classes: Sequence[str],
    shares: Painting,
    draws: Draws,
) -> tuple[Tensor, Tensor]:
    """Canvases and labels made from healthy slices. `tissue` is each one's level of soft tissue."""
    images, size = canvases.unsqueeze(1).float(), canvases.shape[1:]
    tissue = tissue.view(-1, 1, 1, 1)
    y, x = (2 * axis - 1 for axis in box_coordinates(images, boxes))
    organs = _step(6 * draws.noise(size, 64)) - 0.5
    solid = tissue + organs * draws.uniform(0, 20) + draws.noise(size, 2) * draws.uniform(0, 4)

    def filled(density: Tensor) -> Tensor:
        # Matter takes the place of air, so whatever is tissue already stays as it is.
        return images + density * (solid - images).clamp(min=0)

    level = draws.uniform(0, 1)
    grafted = level < shares.base * (_GRAFTED if len(abdomens.fronts) else 0)
    front = grafted * _front(y, x, draws)
    belly = torch.maximum((level < shares.base) * _diaphragm(y, x, grafted, draws), front)
    shoulders = (level > 1 - shares.apex) * _shoulders(y, x, draws)
    images = filled(belly + shoulders)
    gas = ~grafted * belly * _bowel(y, x, draws) + shoulders * _windpipe(y, x, draws)
    images = images.lerp(tissue * draws.uniform(0.15, 0.32), gas)
    if len(abdomens.fronts):
        images = images.lerp(tissue * abdomens.drawn(y, x, draws), front)

    # Darkness in the corners and along the midline is air, but not lung.
    lung = (images < 0.55 * tissue) & (x.abs() ** 3 + y.abs() ** 3 < 1) & (x.abs() > 0.15)
    sites = (F.avg_pool2d((lung & (gas + front < 0.1)).float(), _CELL) > 0.9).float()
    paintable = sites.sum((2, 3), keepdim=True) > 0.03 * _ASPECT * _chest_depth(sites) ** 2
    kind = draws.uniform(0, 1)
    density = torch.zeros_like(images)
    labels = torch.full_like(kind, classes.index(HEALTHY), dtype=torch.int64)
    for name, chosen, lesion in (
        (COVID, kind < shares.covid, _ground_glass),
        (OTHER, kind > 1 - shares.other, _nodules_or_consolidation),
    ):
        if name in classes:
            density += (paintable & chosen) * lesion(sites, x**2 + y**2, draws)
            labels = torch.where(paintable & chosen, classes.index(name), labels)
    return filled(density).squeeze(1), labels.flatten()


def _diaphragm(y: Tensor, x: Tensor, deep: Tensor, draws: Draws) -> Tensor:
    """Two domes, which leave at the least a crescent of lung along the back."""
    depth = draws.uniform(0.2, 1.1) + draws.uniform(-0.25, 0.25, 2)
    depth = (depth + deep * (1.2 - depth) / 3).clamp(0, 1.05)
    across = (_both_sides(x) - draws.uniform(0.28, 0.42, 2)) / (0.25 + 0.35 * depth)
    down = (y + 0.2 + 0.35 * depth) / (0.3 + depth)
    # The top of a dome cuts the slice at a flat angle, which blurs its edge.
    edge = draws.uniform(0.004, 0.025) + 0.06 * (1 - depth).clamp(min=0) ** 2
    return _inside(across.hypot(down), edge, draws)


def _front(y: Tensor, x: Tensor, draws: Draws) -> Tensor:
    """Where a graft lies. Its edge curves forwards at the sides, where the lungs taper."""
    return _inside((x / 1.5).hypot((y + 1) / (1.9 * FRONT)), draws.uniform(0.004, 0.015), draws)


def _shoulders(y: Tensor, x: Tensor, draws: Draws) -> Tensor:
    """Everything but two small, round lungs."""
    across = (_both_sides(x) - draws.uniform(0.5, 0.6, 2)) / draws.uniform(0.28, 0.42)
    down = (y - draws.uniform(0, 0.25)) / draws.uniform(0.4, 0.7)
    return 1 - _inside(across.hypot(down), draws.uniform(0.015, 0.05), draws)


def _windpipe(y: Tensor, x: Tensor, draws: Draws) -> Tensor:
    across = (x - draws.uniform(-0.06, 0.06)) / draws.uniform(0.06, 0.11)
    down = (y + draws.uniform(0.25, 0.6)) / draws.uniform(0.1, 0.18)
    return _inside(across.hypot(down), draws.uniform(0.03, 0.08), draws)


def _bowel(y: Tensor, x: Tensor, draws: Draws) -> Tensor:
    region = ((x - draws.uniform(0.3, 0.55)) / 0.3).hypot((y + draws.uniform(0.3, 0.6)) / 0.4)
    pockets = draws.noise(region.shape[2:], 16) - 2 * region**2 + draws.uniform(-1.5, 1)
    return _step(12 * pockets)


def _step(values: Tensor) -> Tensor:
    # Far tails would be denormal numbers, on which a CPU crawls.
    return values.clamp(-12, 12).sigmoid()


def _both_sides(x: Tensor) -> Tensor:
    return torch.cat([x, -x], 1)


def _inside(distance: Tensor, edge: Tensor, draws: Draws) -> Tensor:
    """Where any channel's distance is below 1, with a wavy outline."""
    distance = distance + 0.04 * draws.noise(distance.shape[2:], 48)
    return _step((1 - distance) / edge).amax(1, keepdim=True)


def _ground_glass(sites: Tensor, outward: Tensor, draws: Draws) -> Tensor:
    """Hazy patches near the chest wall, as is typical of COVID-19."""
    size = outward.shape[2:]
    distance = _foci(sites * F.avg_pool2d(outward, _CELL) ** 2, size, 0.55, draws)
    blotches = draws.noise(size, 12)
    patches = _step((1 - distance + 0.2 * blotches) / draws.uniform(0.08, 0.25))
    texture = draws.uniform(0.05, 0.3) * (draws.noise(size, 3) + draws.noise(size, 7))
    return (patches * draws.uniform(0.15, 0.6) * (1 + texture)).clamp(0, 0.95)


def _nodules_or_consolidation(sites: Tensor, outward: Tensor, draws: Draws) -> Tensor:
    """A cluster of small nodules or a dense mass: signs that speak for another disease."""
    size = outward.shape[2:]
    distance = _foci(sites, size, 0.1, draws)
    fine = draws.noise(size, 3)
    nodules = _step(4 * (fine - draws.uniform(0.5, 1.1))) * _step(6 * (1.4 - distance))
    ragged = 1 - distance + draws.uniform(0.05, 0.25) * (draws.noise(size, 12) + 0.4 * fine)
    airways = _step(6 * (draws.noise(size, 5) - draws.uniform(1.2, 3)))
    mass = _step(ragged / draws.uniform(0.04, 0.12)) * (1 - 0.8 * airways)
    return torch.where(draws.chance(0.5), nodules * draws.uniform(0.5, 0.9), mass)


def _chest_depth(grid: Tensor) -> float:
    """In cells. On a tall canvas, the width limits a chest's size."""
    return min(grid.shape[2], grid.shape[3] / _ASPECT)


def _foci(weights: Tensor, size: Sequence[int], more: float, draws: Draws) -> Tensor:
    """The distance to the nearest of a few ellipses, in units of its radius.

    There is one ellipse, and each further one comes with the probability `more`.
    """
    (rows, columns), depth = weights.shape[2:], _chest_depth(weights)
    cells = torch.multinomial(weights.flatten(1) + 1e-12, _FOCI, True, generator=draws.rng)
    cells = cells[..., None, None]
    down = (torch.arange(rows, device=cells.device).view(-1, 1) - cells // columns) / depth
    across = (torch.arange(columns, device=cells.device) - cells % columns) / depth
    angle, radius = draws.uniform(0, torch.pi, _FOCI), draws.uniform(0.22, 0.42, _FOCI) ** 2
    length = draws.uniform(1, 1.4, _FOCI)
    along = (across * angle.cos() + down * angle.sin()) / length
    distance = along.hypot((down * angle.cos() - across * angle.sin()) * length) / radius
    absent = ~draws.chance(more, _FOCI)
    absent[:, 0] = False
    nearest = (distance + 100 * absent).amin(1, keepdim=True)
    return F.interpolate(nearest, list(size), mode="bilinear")
