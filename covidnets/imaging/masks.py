"""Small operations on masks and grey pictures, in OpenCV for speed."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from covidnets.imaging.canvas import Box, Grey

Mask = NDArray[Any]  # uint8, zero or one
Outline = NDArray[Any]

SQUARE = np.ones((3, 3), np.uint8)


def bounds(mask: Mask) -> Box:
    left, top, width, height = cv2.boundingRect(mask)
    return Box(top, left, height, width)


def area(mask: Mask) -> int:
    return cv2.countNonZero(mask)


def grow(mask: Mask, pixels: int) -> Mask:
    """Widen a mask, or narrow it by a negative number."""
    return (cv2.dilate if pixels > 0 else cv2.erode)(mask, SQUARE, iterations=abs(pixels))


def opened(mask: Mask) -> Mask:
    """A mask without whatever is thinner than three pixels."""
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, SQUARE)


def despeckled(mask: Mask) -> Mask:
    """Each pixel as most of its neighbours are: a median filter, but eight times as fast."""
    return cv2.blur(mask, (3, 3), borderType=cv2.BORDER_REPLICATE)


def edge_share(mask: Mask, inset: int = 0) -> float:
    """How much of the picture's edge a mask covers."""
    inset = min(inset, min(mask.shape) - 1)
    sides = mask[inset], mask[-1 - inset], mask[:, inset], mask[:, -1 - inset]
    edge = np.concatenate(sides)
    return np.count_nonzero(edge) / len(edge)


def histogram(grey: NDArray[Any], mask: Mask) -> NDArray[np.float64]:
    """How many of the masked pixels lie at or below each grey level, in every second row."""
    return cv2.calcHist([grey[::2]], [0], mask[::2], [256], [0, 256]).cumsum(dtype=np.float64)


def level(grey: NDArray[Any], mask: Mask, share: float = 0.5) -> float:
    """The grey level below which `share` of the masked pixels lie."""
    counts = histogram(grey, mask)
    return float(counts.searchsorted(share * counts[-1]))


def shrink(grey: Grey, side: int) -> Grey:
    """Scale a picture down until its longer side is at most `side`."""
    # Halving averages, where one large step would keep the noise of single pixels.
    while max(grey.shape) >= 2 * side and min(grey.shape) > 1:
        grey = _resize(grey, grey.shape[0] / 2, grey.shape[1] / 2)
    scale = min(1, side / max(grey.shape))
    return _resize(grey, grey.shape[0] * scale, grey.shape[1] * scale)


def _resize(grey: Grey, height: float, width: float) -> Grey:
    return np.asarray(cv2.resize(grey, (max(1, round(width)), max(1, round(height)))))


def largest(mask: Mask) -> Sequence[Outline]:
    """The outline of the largest connected part of a mask, or none."""
    return sorted(outlines(mask), key=cv2.contourArea)[-1:]


def outlines(mask: Mask) -> Sequence[Outline]:
    return cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]


def filled(like: Mask, shapes: Sequence[Outline]) -> Mask:
    return cv2.drawContours(np.zeros_like(like), shapes, -1, (1,), cv2.FILLED)
