"""One slice as a radiologist's viewer shows it, and the way there from a scanner's values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covidnets.errors import BadInputError, SkippedError
from covidnets.imaging.canvas import Grey
from covidnets.imaging.limits import check_pixels

Values = NDArray[Any]
Vector = NDArray[np.float64]

# The usual window of the training screenshots: air is grey level 64, fat 207 and muscle 230.
WINDOW_LEVEL = -600
WINDOW_WIDTH = 1600
# Where most scanners' scale ends. Anything lower is padding or noise.
LOWEST_HOUNSFIELD = -1024

_MIN_AXIAL_COSINE = np.cos(np.radians(35))
_MAX_PIXEL_ASPECT = 10


@dataclass(frozen=True)
class Slice:
    """A whole slice: lung window, front of the patient on top, their left on the right."""

    grey: Grey
    series: str | None = None
    position: float | None = None  # mm, growing towards the head
    colour: float = 0.0  # the share of pixels that were coloured before they turned grey


@dataclass(frozen=True)
class Plane:
    """Where pixels lie in the patient, in mm towards their left, back and head."""

    across: Vector  # from one column to the next
    down: Vector  # from one row to the next
    origin: Vector | None = None  # the first pixel

    def __post_init__(self) -> None:
        (x, y, z), (u, v, w) = self.across.tolist(), self.down.tolist()
        normal = [abs(y * w - z * v), abs(z * u - x * w), abs(x * v - y * u)]
        if not 0 < math.hypot(*normal) < math.inf:
            raise BadInputError("the slice's orientation or pixel spacing is invalid")
        if normal[2] < _MIN_AXIAL_COSINE * math.hypot(*normal):
            names = ("a sagittal", "a coronal", "an oblique")
            raise SkippedError(f"{names[normal.index(max(normal))]} reformat, not an axial slice")

    def show(self, stored: Grey, series: str | None = None) -> Slice:
        return Slice(self._upright(stored), series, self._position(*stored.shape))

    def _position(self, rows: int, columns: int) -> float | None:
        if self.origin is None:
            return None
        # Unlike a corner, the centre of a tilted slice stays put when the slice is stored flipped.
        centre = self.origin[2] + (self.down[2] * (rows - 1) + self.across[2] * (columns - 1)) / 2
        return float(centre) if math.isfinite(centre) else None

    def _upright(self, grey: Grey) -> Grey:
        across, down = self.across, self.down
        if abs(across[0] * down[1]) < abs(across[1] * down[0]):
            grey, across, down = grey.T, down, across
        grey = np.ascontiguousarray(
            grey[:: 1 if down[1] > 0 else -1, :: 1 if across[0] > 0 else -1]
        )
        aspect = math.hypot(*down) / math.hypot(*across)
        if max(aspect, 1 / aspect) > _MAX_PIXEL_ASPECT:
            raise BadInputError(f"pixels are over {_MAX_PIXEL_ASPECT} times as long as wide")
        height, width = round(len(grey) * max(aspect, 1)), round(grey.shape[1] / min(aspect, 1))
        if (height, width) == grey.shape:
            return grey
        check_pixels(height, width)
        return np.asarray(Image.fromarray(grey).resize((width, height), Image.Resampling.BICUBIC))


def lung_window(hounsfield: Values) -> Grey:
    # fmax also turns NaN, which resampling tools leave outside the scan, into air.
    levels = np.fmax(hounsfield, LOWEST_HOUNSFIELD, dtype=np.float32)
    levels -= WINDOW_LEVEL - WINDOW_WIDTH / 2
    levels *= 255 / WINDOW_WIDTH
    levels += 0.5
    grey: Grey = np.minimum(levels, 255, out=levels).astype(np.uint8)
    return grey


def is_hounsfield(values: Values) -> bool:
    """Whether values of unknown scale show air and soft tissue where CT has them."""
    sample = values[::4, ::4]
    air = np.mean(sample < -500)
    tissue = np.mean(np.abs(sample.astype(np.float32)) < 200)
    return bool(air > 0.01 and tissue > 0.01 and np.mean(sample > 500) < 0.25)


def is_eight_bit(values: Values) -> bool:
    """Whether a wider type merely holds the grey levels of an ordinary picture."""
    return bool(values.min() >= 0 and values.max() <= 255)
