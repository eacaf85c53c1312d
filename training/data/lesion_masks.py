"""Lesion masks: a picture the size of its slice, where 2 is lesion, 1 lung and 0 the rest."""

from pathlib import Path

import numpy as np
from PIL import Image

from covidnets.errors import DataError
from covidnets.imaging.canvas import Grey, fit
from covidnets.training.data.folders import Decoded

_LESION = 2


def lesion_on_canvas(path: Path, found: Decoded) -> Grey:
    """255 where the slice's canvas shows a lesion, and 0 elsewhere."""
    height, width = found.slice.grey.shape
    try:
        with Image.open(path) as picture:
            if picture.size != (width, height):
                raise ValueError(f"it must be {width}x{height} pixels, as its slice is")
            # A palette only colours the numbers.
            values = np.asarray(picture if picture.mode == "P" else picture.convert("L"))
        if values.max() > _LESION:
            raise ValueError(f"it must hold 2 for lesion and 0 or 1 elsewhere, not {values.max()}")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot use the mask {path}: {error}") from error
    lesion = (values[found.prepared.crop.region] == _LESION).astype(np.uint8) * np.uint8(255)
    canvas, box = fit(lesion, found.size)
    inside = np.zeros_like(canvas)
    inside[box.region] = canvas[box.region]
    return inside
