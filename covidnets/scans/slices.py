"""One slice as a radiologist's viewer shows it, and the way there from a scanner's pixels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans.limits import check_pixels

Values = NDArray[Any]
Vector = tuple[float, float, float]

# The usual window of the training screenshots, level -600 and width 1600, gives 51 grey levels to
# 320 units: air is 64, fat 207 and muscle 230.
_BLACK, _WHITE = -1400, 200
_LEVELS, _UNITS = 51, 320
# Where most scanners' scale ends. Anything lower is padding or noise.
_LOWEST = -1024
_USUAL_INTERCEPTS = (0, -1000, -1024, -2048, -8192)

_MIN_AXIAL_COSINE = np.cos(np.radians(35))
_MAX_PIXEL_ASPECT = 10
_MAX_MM = 1e6


@dataclass(frozen=True)
class Slice:
    """A whole slice: lung window, front of the patient on top, their left on the right."""

    grey: NDArray[np.uint8]
    series: str | None = None  # only from a whole DICOM file: a source's bytes name nothing
    position: float | None = None  # mm, growing towards the head
    colour: float = 0.0  # the share of pixels that were coloured before they turned grey
    study: str | None = None
    thickness: float | None = None  # mm
    spacing: float | None = None  # mm from one pixel of `grey` to the next
    sided: bool = False  # whether the file states which side is the patient's left


class Plane(Struct, omit_defaults=True):
    """Where pixels lie in the patient, in mm towards their left, back and head."""

    across: Vector = (1, 0, 0)  # from one column to the next
    down: Vector = (0, 1, 0)  # from one row to the next
    position: float | None = None
    thickness: float | None = None
    to_scale: bool = False  # whether the steps are millimetres, or only proportions
    sided: bool = False

    def __post_init__(self) -> None:
        (x, y, z), (u, v, w) = self.across, self.down
        normal = [abs(y * w - z * v), abs(z * u - x * w), abs(x * v - y * u)]
        if not 0 < math.hypot(*normal) < _MAX_MM:
            raise BadInputError("the slice's orientation or pixel spacing is invalid")
        if normal[2] < _MIN_AXIAL_COSINE * math.hypot(*normal):
            names = ("a sagittal", "a coronal", "an oblique")
            raise SkippedError(f"{names[normal.index(max(normal))]} reformat, not an axial slice")
        if self.position is not None and not abs(self.position) < _MAX_MM:
            self.position = None
        if self.thickness is not None and not 0 < self.thickness < _MAX_MM:
            self.thickness = None

    def show(self, stored: NDArray[np.uint8], colour: float = 0.0) -> Slice:
        spacing = min(math.hypot(*self.across), math.hypot(*self.down))
        return Slice(
            self.upright(stored),
            position=self.position,
            colour=colour,
            thickness=self.thickness,
            spacing=spacing if self.to_scale else None,
            sided=self.sided,
        )

    def upright(self, grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
        across, down = self.across, self.down
        if abs(across[0] * down[1]) < abs(across[1] * down[0]):
            grey, across, down = grey.T, down, across
        grey = np.ascontiguousarray(
            grey[:: 1 if down[1] > 0 else -1, :: 1 if across[0] > 0 else -1]
        )
        aspect = math.hypot(*down) / math.hypot(*across)
        if not 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT:
            raise BadInputError(f"pixels are over {_MAX_PIXEL_ASPECT} times as long as wide")
        height, width = round(len(grey) * max(aspect, 1)), round(grey.shape[1] / min(aspect, 1))
        if (height, width) == grey.shape:
            return grey
        check_pixels(height, width)
        return np.asarray(Image.fromarray(grey).resize((width, height), Image.Resampling.BICUBIC))


def centre_height(first: float, across: Vector, down: Vector, shape: tuple[int, int]) -> float:
    """Unlike its first pixel, the centre of a tilted slice stays put when it is stored flipped."""
    return first + (down[2] * (shape[0] - 1) + across[2] * (shape[1] - 1)) / 2


def hounsfield_of(grey: NDArray[np.float32]) -> NDArray[np.float32]:
    """What grey levels stand for, if the picture is in the lung window."""
    return grey * (_UNITS / _LEVELS) + _BLACK


def lung_window(values: Values, slope: float = 1, intercept: float = 0) -> NDArray[np.uint8]:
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
    grey: NDArray[np.uint8] = steps.astype(np.uint8)
    grey += darkest
    return grey
