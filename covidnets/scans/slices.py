"""One slice as a radiologist's viewer shows it, and the way there from a scanner's values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covidnets.errors import BadInputError, SkippedError
from covidnets.imaging.canvas import Grey
from covidnets.scans.limits import check_pixels

Values = NDArray[Any]
Vector = NDArray[np.float64]

# The usual window of the training screenshots, level -600 and width 1600, gives 51 grey levels to
# 320 units: air is 64, fat 207 and muscle 230.
_BLACK, _WHITE = -1400, 200
_LEVELS, _UNITS = 51, 320
# Where most scanners' scale ends. Anything lower is padding or noise.
_LOWEST = -1024
_USUAL_INTERCEPTS = (0, -1000, -1024, -2048, -8192)

_MIN_AXIAL_COSINE = np.cos(np.radians(35))
_MAX_PIXEL_ASPECT = 10


@dataclass(frozen=True)
class Slice:
    """A whole slice: lung window, front of the patient on top, their left on the right."""

    grey: Grey
    series: str | None = None
    position: float | None = None  # mm, growing towards the head
    colour: float = 0.0  # the share of pixels that were coloured before they turned grey
    study: str | None = None
    thickness: float | None = None  # mm
    spacing: float | None = None  # mm from one pixel of `grey` to the next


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

    def show(self, stored: Grey, series: str | None = None, study: str | None = None) -> Slice:
        return Slice(self._upright(stored), series, self._position(*stored.shape), study=study)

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


def lung_window(values: Values, slope: float = 1, intercept: float = 0) -> Grey:
    """Grey levels for the Hounsfield units `values * slope + intercept`."""
    steps: Values
    low, high = _LOWEST - intercept, _WHITE - intercept
    if values.dtype in (np.int16, np.uint16) and slope == 1 and intercept in _USUAL_INTERCEPTS:
        # Nearly every scan comes this way, and 16-bit arithmetic is several times as fast.
        steps = values.clip(max(int(low), np.iinfo(values.dtype).min), int(high)).view(np.uint16)
        steps -= int(low) % (1 << 16)
    else:
        # fmax also turns NaN, which resampling tools leave outside the scan, into air.
        steps = np.multiply(values, slope, dtype=np.float32)
        np.fmin(np.fmax(steps, low, out=steps), high, out=steps)
        steps -= low
    darkest, remainder = divmod((_LOWEST - _BLACK) * _LEVELS + _UNITS // 2, _UNITS)
    steps *= _LEVELS
    steps += remainder
    steps = steps.astype(np.uint16, copy=False)
    steps //= _UNITS
    grey: Grey = steps.astype(np.uint8)
    grey += darkest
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
