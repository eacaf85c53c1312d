"""Smoothing a slice that is far grainier than those the networks have learnt from.

Thin slices with a sharp lung kernel have ten times their noise, in which the networks lose ground
glass. Filters that keep edges do worse than a plain blur.
"""

import cv2
import numpy as np

from covidnets.imaging.canvas import CanvasSize, Grey

# Grain in grey levels, and the blur that it gets. Hardly any training slice has more than the
# first, whose blur changes nearly nothing, so there is no jump. Wider blurs gain nothing.
_GRAINS, _SIGMAS = (5, 6, 12), (0.3, 0.6, 0.9)


def smoothed(grey: Grey, size: CanvasSize) -> Grey:
    """`grey` is the part of a canvas of this size that the slice fills."""
    # On a smaller canvas, which has averaged the noise already, the vessels look like grain.
    scale = size.width / CanvasSize().width
    grain = scale * cv2.norm(grey, cv2.blur(grey, (3, 3)), cv2.NORM_L1) / grey.size
    if grain <= _GRAINS[0]:
        return grey
    sigma = scale * float(np.interp(grain, _GRAINS, _SIGMAS))
    return np.asarray(cv2.GaussianBlur(grey, (0, 0), sigma), np.uint8)
