"""Putting lesions into clear slices.

The same slice is then seen with and without disease, so nothing but the lesion can tell them
apart: not the scanner, the window or the patient's build.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from covidnets.imaging.canvas import Box, Grey
from covidnets.imaging.lungs import find_anatomy
from covidnets.imaging.masks import grow, shrink
from covidnets.imaging.screen import ScreenLimits, passes
from covidnets.training.augment.draws import Draws
from covidnets.training.data.examples import Examples

# Lengths are shares of the canvas's height, and areas shares of its square.
_REAL_RADII, _SOLID_RADII = (0.05, 0.6), (0.04, 0.15)
_FEATHER = 0.008
# The least that a lesion must add, as an area of air turned to tissue. Less may be a vessel.
_LEAST_REAL, _LEAST_SOLID = 0.0007, 0.002
# Shares of the crop. In a sliver of lung, a lesion looks like the diaphragm.
_LEAST_LESION, _LEAST_LUNG = 0.003, 0.12
_BANDS = 0.35  # of solid lesions, which are drawn out like scars and collapsed lobules


class Pasted(NamedTuple):
    canvases: Tensor
    # False where too little of the lesion met lung. That canvas is unchanged.
    shown: Tensor
    # The row of the slice that the lesion came from, and its share of the new slice's lung.
    donors: Tensor
    opacity: Tensor


class Lesions:
    """The masked lesions of a data set, and the lungs of its clear slices."""

    def __init__(self, examples: Examples, donors: list[int], device: torch.device) -> None:
        canvases, boxes = examples.canvases.numpy(), [each.box for each in examples.prepared]
        planes = [_lifted(canvases[row], boxes[row], examples.lesions[row]) for row in donors]
        # [donors, density and mask, height, width]
        self._planes = torch.from_numpy(np.stack(planes)).to(device)
        self._donors = torch.tensor(donors, device=device)
        self._sizes = examples.boxes[:, 2:].float().to(device)
        self.hosts = torch.zeros(len(examples), dtype=torch.bool)
        lungs, levels = [], []
        for row in examples.clear.nonzero()[:, 0].tolist():
            lung, box = _lungs(canvases[row], boxes[row]), boxes[row]
            is_chest = passes(examples.prepared[row].measures, ScreenLimits())
            if is_chest and lung[box.region].mean() > _LEAST_LUNG:
                self.hosts[row] = True
                lungs.append(lung)
                levels.append((np.median(canvases[row][lung]), _tissue(canvases[row][box.region])))
        self._place = (self.hosts.cumsum(0) - 1).to(device)
        self._lungs = torch.from_numpy(np.array(lungs)).to(device)
        self._levels = torch.tensor(levels, dtype=torch.float32, device=device)

    @classmethod
    def of(cls, examples: Examples, device: torch.device) -> "Lesions | None":
        """None for a data set without masked lesions."""
        donors = [
            row
            for row, mask in examples.lesions.items()
            if (mask[examples.prepared[row].box.region] > 127).mean() > _LEAST_LESION
        ]
        return cls(examples, donors, device) if donors else None

    def real(self, canvases: Tensor, rows: Tensor, draws: Draws) -> Pasted:
        """Part of a real lesion, at about the place where it lay in its own chest."""
        donors, planes, spot = self._draw(draws)
        zoom = (self._sizes[donors] / self._sizes[rows])[..., None, None] / draws.uniform(0.9, 1.15)
        mirror = torch.where(draws.chance(0.5), -1, 1)
        at = (_grid(canvases) + draws.uniform(-0.05, 0.05, 2)) * zoom
        at = torch.cat([at[:, :1], at[:, 1:] * mirror], 1)
        density, mask = _sample(planes, at).chunk(2, 1)
        distance = (at - spot).square().sum(1, keepdim=True) / draws.scale(*_REAL_RADII) ** 2
        mask = mask * _bell(distance**2)
        density = (density * mask * draws.uniform(0.6, 1.1)).clamp(max=1)
        return self._put(canvases, rows, donors, density, mask, _LEAST_REAL)

    def solid(self, canvases: Tensor, rows: Tensor, draws: Draws) -> Pasted:
        """A nodule, mass or band anywhere in the lung, whose edge has a real lesion's texture."""
        donors, planes, spot = self._draw(draws)
        y, x = (_grid(canvases) - _somewhere(self._lungs[self._place[rows]], draws)).chunk(2, 1)
        angle = draws.uniform(0, 2 * math.pi)
        along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
        texture = _sample(planes[:, :1], spot + torch.cat([across, along], 1))
        radius = draws.scale(*_SOLID_RADII)
        stretch = torch.where(draws.chance(_BANDS), draws.scale(1, 4), 1)
        across = across + draws.uniform(-1.5, 1.5) * along**2
        core = _bell((along / radius / stretch) ** 2 + (across / radius * stretch) ** 2)
        density = ((core * (0.55 + texture) - 0.35) * draws.uniform(2, 6)).clamp(0, 1)
        density = F.avg_pool2d(density, 3, 1, 1)
        return self._put(canvases, rows, donors, density, density, _LEAST_SOLID)

    def _draw(self, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        """A donor for each slice, its planes, and a point in its lesion."""
        picks = torch.randint(
            len(self._donors), (draws.images,), generator=draws.rng, device=draws.rng.device
        )
        planes = self._planes[picks]
        return self._donors[picks], planes, _somewhere(planes[:, 1] ** 2, draws)

    def _put(
        self,
        canvases: Tensor,
        rows: Tensor,
        donors: Tensor,
        density: Tensor,
        mask: Tensor,
        least: float,
    ) -> Pasted:
        """A lesion fills air, so vessels show through it and the chest wall hides it."""
        lungs = self._lungs[self._place[rows]]
        air, tissue = self._levels[self._place[rows]].T[..., None, None]
        added = density[:, 0] * lungs * (tissue - canvases).clamp(min=0)
        area = (added / (tissue - air).clamp(min=1)).sum((1, 2)) / canvases.shape[1] ** 2
        shown = area > least
        pasted = (canvases + added * shown[:, None, None]).round().to(canvases.dtype)
        return Pasted(pasted, shown, donors, (mask[:, 0] * lungs).sum((1, 2)) / lungs.sum((1, 2)))


def _tissue(grey: Grey) -> float:
    return float(np.percentile(grey, 85))


def _lifted(canvas: Grey, box: Box, mask: Grey) -> NDArray[np.float32]:
    """How dense the slice is, from clear lung (0) to tissue (1), and its mask with a soft edge."""
    grey = canvas[box.region]
    tissue, dark = _tissue(grey), np.percentile(grey, 5)
    air = np.median(grey[grey <= dark + 0.3 * (tissue - dark)])
    density = ((canvas - air) / max(tissue - air, 1)).clip(0, 1)
    soft = cv2.GaussianBlur(mask / 255, (0, 0), _FEATHER * len(canvas))
    return np.array([density, soft], np.float32)


def _lungs(canvas: Grey, box: Box) -> NDArray[np.bool_]:
    found = grow(find_anatomy(shrink(canvas[box.region], 160)).lungs, 1)
    lungs = np.zeros(canvas.shape, bool)
    lungs[box.region] = cv2.resize(found, (box.width, box.height))
    return lungs


def _bell(squares: Tensor) -> Tensor:
    # Far from its middle, the exponential would fall into numbers that processors are slow at.
    return (-squares.clamp(max=20)).exp()


def _grid(planes: Tensor) -> Tensor:
    """[2, height, width]: each pixel's y and x from the middle, in heights of the canvas."""
    height = planes.shape[-2]
    axes = (
        (torch.arange(side, device=planes.device) + 0.5 - side / 2) / height
        for side in planes.shape[-2:]
    )
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def _sample(planes: Tensor, at: Tensor) -> Tensor:
    height, width = planes.shape[2:]
    grid = torch.stack([at[:, 1] * 2 * height / width, at[:, 0] * 2], -1)
    return F.grid_sample(planes, grid, align_corners=False)


def _somewhere(weights: Tensor, draws: Draws) -> Tensor:
    """[slices, 2, 1, 1]: a point of each plane, drawn by its weights."""
    totals = weights.flatten(1).float().cumsum(1)
    index = torch.searchsorted(totals, draws.uniform(0, 1)[:, 0, 0] * totals[:, -1:])[:, 0]
    return _grid(weights).flatten(1)[:, index].T[..., None, None]
