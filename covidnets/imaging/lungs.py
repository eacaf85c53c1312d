"""Finding the body and the lungs in a grey slice of unknown window."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from covidnets.imaging.canvas import Box, Grey

Mask = NDArray[Any]  # uint8, zero or one

# From air (0) to soft tissue (1). Ground glass lies below this, and fat above.
_AERATED = 0.68
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_SQUARE = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class Anatomy:
    body: Mask  # with the lungs
    lungs: Mask  # only their aerated parts
    tissue: float  # the grey level of soft tissue


def bounds(mask: Mask) -> Box:
    left, top, width, height = cv2.boundingRect(mask)
    return Box(top, left, height, width)


def level(grey: Grey, mask: Mask, share: float = 0.5) -> float:
    """The grey level below which `share` of the masked pixels lie."""
    counts = cv2.calcHist([grey], [0], mask, [256], [0, 256]).cumsum()
    return float(np.searchsorted(counts, share * counts[-1]))


def find_anatomy(grey: Grey) -> Anatomy:
    _, bright = cv2.threshold(grey, 0, 1, cv2.THRESH_OTSU)
    air, tissue = level(grey, 1 - bright), level(grey, bright, 0.6)
    _, solid = cv2.threshold(grey, air + _AERATED * (tissue - air), 1, cv2.THRESH_BINARY)
    body = np.zeros_like(grey)
    contours, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if contours:
        cv2.drawContours(body, [max(contours, key=cv2.contourArea)], 0, (1,), cv2.FILLED)
    return Anatomy(body, cv2.morphologyEx(body & (1 - solid), cv2.MORPH_OPEN, _SQUARE), tissue)
