"""The clear slices that tissue can be drawn into: where their lungs are, and how bright."""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covidnets.imaging.canvas import Box, Grey
from covidnets.imaging.lungs import WORKING_SIDE, find_anatomy
from covidnets.imaging.masks import grow, shrink
from covidnets.imaging.screen import ScreenLimits, passes
from covidnets.training.augment.planes import grid
from covidnets.training.data.examples import Examples

# Of the crop. In a sliver of lung, a lesion looks like the diaphragm.
_LEAST_LUNG = 0.12
# Below the hila, the heart fills the front of the chest and lung lies beside the spine. A basal
# slice has this much more lung behind than in front, as a share of the middle of the chest.
_BASAL = 0.53

Lung = NDArray[np.bool_]


class Hosts:
    def __init__(self, examples: Examples, device: torch.device) -> None:
        # By row of `examples`. They stay on the CPU, so that choosing never waits for a GPU.
        self.chosen, self.basal = torch.zeros(2, len(examples), dtype=torch.bool)
        lungs, levels, ends = [], [], []
        for row in examples.clear.nonzero()[:, 0].tolist():
            canvas, prepared = examples.canvases[row].numpy(), examples.prepared[row]
            lung, crop = _lungs(canvas, prepared.box), prepared.box.region
            if passes(prepared.measures, ScreenLimits()) and lung[crop].mean() > _LEAST_LUNG:
                corners = np.percentile(np.argwhere(lung), [1, 99], axis=0).round().astype(int)
                (top, left), (bottom, right) = corners
                self.chosen[row], self.basal[row] = True, _is_basal(lung[top:bottom, left:right])
                lungs.append(lung)
                levels.append((np.median(canvas[lung]), tissue_of(canvas[crop])))
                ends.append((corners - np.array(lung.shape) / 2) / len(lung))
        self._place = (self.chosen.cumsum(0) - 1).to(device)
        self._basal: Tensor = self.basal.to(device)
        self._lungs = torch.from_numpy(np.array(lungs)).to(device)
        self._levels, self._ends = (
            torch.tensor(np.array(each), dtype=torch.float32, device=device)
            for each in (levels, ends)
        )

    def lungs(self, rows: Tensor) -> Tensor:
        return self._lungs[self._place[rows]]

    def places(self, rows: Tensor) -> Tensor:
        """[slices, 2, height, width]: each pixel's y and x, from -1 to 1 across both lungs."""
        first, last = self._ends[self._place[rows]][..., None, None].unbind(1)
        return (grid(self._lungs) * 2 - first - last) / (last - first)

    def are_basal(self, rows: Tensor) -> Tensor:
        return self._basal[rows, None, None]

    def fill(self, canvases: Tensor, rows: Tensor, density: Tensor) -> tuple[Tensor, Tensor]:
        """The grey levels to add, and the area of air that they turn to tissue.

        Only air is filled, so vessels show through and the chest wall hides the rest.
        """
        air, tissue = self._levels[self._place[rows]].T[..., None, None]
        added = density[:, 0] * self.lungs(rows) * (tissue - canvases).clamp(min=0)
        return added, (added / (tissue - air).clamp(min=1)).sum((1, 2)) / canvases.shape[1] ** 2


def tissue_of(grey: Grey) -> float:
    return float(np.percentile(grey, 85))


def _lungs(canvas: Grey, box: Box) -> Lung:
    found = grow(find_anatomy(shrink(canvas[box.region], WORKING_SIDE)).lungs, 2)
    lungs = np.zeros(canvas.shape, bool)
    lungs[box.region] = cv2.resize(found, (box.width, box.height))
    return lungs


def _is_basal(lungs: Lung) -> bool:
    height, width = lungs.shape
    middle = lungs[:, width // 4 : -width // 4]
    front, back = (
        middle[int(start * height) : int(end * height)].mean()
        for start, end in ((0.15, 0.45), (0.55, 0.75))
    )
    return bool(back - front > _BASAL)
