"""Real abdomens to graft on to healthy slices.

Where only ill patients' slices reach the base of the lungs, a network takes stomach and bowel for
disease. Once it has seen the same abdomens in front of healthy lungs, they tell it nothing.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.training.augment.draws import Draws

# A graft covers at most this share of a slice, from the front.
FRONT = 0.55
_SIZE = 140, 348
_MOST = 512


@dataclass(frozen=True)
class Abdomens:
    """The fronts of slices that hold next to no lung there, with soft tissue at 1."""

    fronts: Tensor

    @classmethod
    def among(cls, canvases: Tensor, boxes: Tensor, tissue: Tensor) -> "Abdomens":
        found = []
        for canvas, box, level in zip(canvases, boxes.tolist(), tissue, strict=True):
            top, left, height, width = box
            front = canvas[top : top + round(FRONT * height), left : left + width] / level
            if level > 0 and _is_abdomen(front):
                found.append(F.interpolate(front[None, None], _SIZE, mode="bilinear").half())
        spread = found[:: len(found) // _MOST + 1]
        return cls(torch.cat([torch.empty(0, 1, *_SIZE).half(), *spread]))

    def drawn(self, y: Tensor, x: Tensor, draws: Draws) -> Tensor:
        """One for each image, at coordinates that run from -1 to 1 across its slice."""
        picks = draws.uniform(0, len(self.fronts)).flatten().long() % len(self.fronts)
        down = (y + 1) / FRONT - 1
        size = -1, -1, y.shape[2], x.shape[3]
        grid = torch.cat([x.expand(size), down.expand(size)], 1).movedim(1, -1)
        return F.grid_sample(self.fronts[picks].float(), grid, "bilinear", "border", False)


def _is_abdomen(front: Tensor) -> bool:
    rows, columns = front.shape
    middle = front[rows // 4 :, columns // 8 : -columns // 8]
    # Gas is black and organs are bright. What lies between may be diseased lung.
    hazy = (front > 0.45) & (front < 0.75)
    return bool((middle > 0.75).float().mean() > 0.9 and hazy.float().mean() < 0.03)
