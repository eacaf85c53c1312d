"""The fixed grey canvas that every network reads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Grey = NDArray[np.uint8]

# ImageNet's mean colour, turned grey.
PADDING = 117


@dataclass(frozen=True)
class CanvasSize:
    height: int = 253
    width: int = 349


@dataclass(frozen=True)
class Box:
    """A rectangle of whole pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def region(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


def fit(grey: Grey, size: CanvasSize) -> tuple[Grey, Box]:
    """Scale a slice to fit the canvas, centre it, and say where it lies."""
    scale = min(size.height / grey.shape[0], size.width / grey.shape[1])
    height, width = (max(1, round(side * scale)) for side in grey.shape)
    box = Box((size.height - height) // 2, (size.width - width) // 2, height, width)
    canvas = np.full((size.height, size.width), PADDING, np.uint8)
    # Pillow would copy a crop byte by byte, which takes as long as resizing it.
    picture = Image.fromarray(np.ascontiguousarray(grey))
    canvas[box.region] = picture.resize((width, height), Image.Resampling.BILINEAR)
    return canvas, box
