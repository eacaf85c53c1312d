"""Bringing a picture in a wide or high window back to the lung window.

The networks take dim tissue for a sign of disease. A narrow window cannot be undone, since it
turns all tissue white and so hides its own width.
"""

import cv2
import numpy as np

from covidnets.imaging.canvas import Grey

# In the lung window: soft tissue with its usual fat, and the darkest of air and lung.
_TISSUE, _AIR = 226, 66
# Fat alone has the second level there, so brighter tissue may be in that window already. Between
# the two, the change comes in by degrees.
_SURELY_DIM, _FAT = 195, 207
# A blank picture has no contrast to stretch.
_LEAST_CONTRAST = 20


def brightened(grey: Grey, air: float, tissue: float) -> Grey:
    """`air` and `tissue` are the picture's own grey levels."""
    if tissue >= _FAT or tissue - air < _LEAST_CONTRAST:
        return grey
    # Air is never darkened: in a tight crop, the darkest thing may be ground glass.
    black, own = max(air, _AIR), np.arange(256)
    stretched = black + (own - air) * (_TISSUE - black) / (tissue - air)
    levels = own + (stretched - own) * np.interp(tissue, (_SURELY_DIM, _FAT), (1, 0))
    return np.asarray(cv2.LUT(grey, levels.clip(0, 255).round().astype(np.uint8)), np.uint8)
