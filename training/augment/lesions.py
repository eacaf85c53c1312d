"""Putting lesions into clear slices.

The same slice is then seen with and without disease, so nothing but the lesion can tell them
apart: not the scanner, the window or the patient's build.
"""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covidnets.imaging.canvas import Box, Grey
from covidnets.training.augment import shapes
from covidnets.training.augment.draws import Draws
from covidnets.training.augment.hosts import Hosts, tissue_of
from covidnets.training.augment.planes import bell, grid, sample, somewhere
from covidnets.training.data.examples import Examples

# Lengths are shares of the canvas's height, and areas shares of its square.
_REAL_RADII = 0.05, 0.6
_FEATHER = 0.008
# The least that a lesion must add, as an area of air turned to tissue. Less may be a vessel, or
# the chest wall's own unevenness.
_LEAST_REAL, _LEAST_MASS, _LEAST_AIRLESS = 0.0007, 0.002, 0.03
_LEAST_LESION = 0.003  # of a donor's crop


class Pasted(NamedTuple):
    canvases: Tensor
    # False where too little of the lesion met lung. That canvas is unchanged.
    shown: Tensor
    # The lesion's share of the lung.
    opacity: Tensor
    # The row of the slice that a real lesion came from.
    donors: Tensor | None = None


class Lesions:
    """The masked lesions of a data set, and the clear slices that can take them."""

    def __init__(self, examples: Examples, donors: list[int], device: torch.device) -> None:
        canvases, boxes = examples.canvases.numpy(), [each.box for each in examples.prepared]
        planes = [_lifted(canvases[row], boxes[row], examples.lesions[row]) for row in donors]
        # [donors, density and mask, height, width]
        self._planes = torch.from_numpy(np.stack(planes)).to(device)
        self._donors = torch.tensor(donors, device=device)
        self._sizes = examples.boxes[:, 2:].float().to(device)
        self.hosts = Hosts(examples, device)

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
        at = (grid(canvases) + draws.uniform(-0.05, 0.05, 2)) * zoom
        at = torch.cat([at[:, :1], at[:, 1:] * mirror], 1)
        density, mask = sample(planes, at).chunk(2, 1)
        distance = (at - spot).square().sum(1, keepdim=True) / draws.scale(*_REAL_RADII) ** 2
        mask = mask * bell(distance**2)
        density = (density * mask * draws.uniform(0.6, 1.1)).clamp(max=1)
        return self._put(canvases, rows, density, mask, _LEAST_REAL)._replace(donors=donors)

    def mass(self, canvases: Tensor, rows: Tensor, draws: Draws) -> Pasted:
        _, planes, spot = self._draw(draws)
        density = shapes.mass(self.hosts, rows, planes[:, :1], spot, draws)
        return self._put(canvases, rows, density, density, _LEAST_MASS)

    def airless_part(self, canvases: Tensor, rows: Tensor, draws: Draws) -> Pasted:
        density = shapes.airless_part(self.hosts, rows, draws)
        return self._put(canvases, rows, density, density, _LEAST_AIRLESS)

    def dome(self, canvases: Tensor, rows: Tensor, draws: Draws) -> Tensor:
        """What looks most like a mass without being one."""
        added, _ = self.hosts.fill(canvases, rows, shapes.dome(self.hosts, rows, draws))
        return (canvases + added).round().to(canvases.dtype)

    def _draw(self, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        """A donor for each slice, its planes, and a point in its lesion."""
        picks = torch.randint(
            len(self._donors), (draws.images,), generator=draws.rng, device=draws.rng.device
        )
        planes = self._planes[picks]
        return self._donors[picks], planes, somewhere(planes[:, 1] ** 2, draws)

    def _put(
        self, canvases: Tensor, rows: Tensor, density: Tensor, mask: Tensor, least: float
    ) -> Pasted:
        added, area = self.hosts.fill(canvases, rows, density)
        shown, lungs = area > least, self.hosts.lungs(rows)
        pasted = (canvases + added * shown[:, None, None]).round().to(canvases.dtype)
        return Pasted(pasted, shown, (mask[:, 0] * lungs).sum((1, 2)) / lungs.sum((1, 2)))


def _lifted(canvas: Grey, box: Box, mask: Grey) -> NDArray[np.float32]:
    """How dense the slice is, from clear lung (0) to tissue (1), and its mask with a soft edge."""
    grey = canvas[box.region]
    tissue, dark = tissue_of(grey), np.percentile(grey, 5)
    air = np.median(grey[grey <= dark + 0.3 * (tissue - dark)])
    density = ((canvas - air) / max(tissue - air, 1)).clip(0, 1)
    soft = cv2.GaussianBlur(mask / 255, (0, 0), _FEATHER * len(canvas))
    return np.array([density, soft], np.float32)
