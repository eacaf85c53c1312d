"""Bringing a picture in a wide or high window back to the lung window.

The networks take dim tissue for a sign of disease. A narrow window cannot be undone, since it
turns all tissue white and so hides its own width.
"""

import cv2
import numpy as np

from covidnets.imaging.canvas import Grey

# In the lung window: soft tissue with its fat, and the darkest of air and lung.
_TISSUE, _AIR = 226, 66
# Air moves in full once tissue is this much too dim, so that no small change makes a jump.
_RAMP = 25
# A blank picture has no contrast to stretch.
_LEAST_CONTRAST = 20


def brightened(grey: Grey, air: float, tissue: float) -> Grey:
    """`air` and `tissue` are the picture's own grey levels. Bright pictures stay as they are."""
    if tissue >= _TISSUE or tissue - air < _LEAST_CONTRAST:
        return grey
    # Air is never darkened: in a tight crop, the darkest thing may be ground glass.
    black = np.interp(_TISSUE - tissue, (0, _RAMP), (air, max(air, _AIR)))
    levels = black + (np.arange(256) - air) * (_TISSUE - black) / (tissue - air)
    return np.asarray(cv2.LUT(grey, levels.clip(0, 255).round().astype(np.uint8)), np.uint8)
