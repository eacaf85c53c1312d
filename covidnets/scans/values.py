"""What stored values mean. A file's claim is checked against where air and soft tissue lie."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from covidnets.errors import BadInputError
from covidnets.scans.slices import Values, lung_window

_SAMPLE_SIDE = 40
_AIR = -1000
_AIR_GREY = lung_window(np.array([-np.inf]))[0]
_BELOW_AIR, _ABOVE_METAL = -1200, 3071
_FAT, _CONTRAST = -250, 150  # The middle of any body's values lies between these.
# The intercepts that writers lose, double or negate, each with the range that air must then lie in.
# Those in the second row are rarer, and only 24 units from some in the first.
_INTERCEPTS = {
    **dict.fromkeys((0, -1024, 1024, -2048, 2048, -4096, -8192, -32768, 31744), (-1012, -965)),
    **dict.fromkeys((-1000, 1000, -2000), (-1008, -992)),
}


class Scale(Struct, frozen=True, omit_defaults=True):
    """How words of pixel data become Hounsfield units."""

    slope: float = 1.0
    intercept: float = 0.0
    # These upper bits may hold an overlay, or lack the sign.
    unused_bits: Annotated[int, Meta(ge=0, lt=64)] = 0
    padding: tuple[int, int] | None = None  # the least and greatest value that the file declares so
    # Where the range of a word starts, if not where its type says.
    lowest: Annotated[int, Meta(ge=-40_000, le=40_000)] | None = None

    def __post_init__(self) -> None:
        if not (1e-9 < abs(self.slope) < 1e9 and abs(self.intercept) < 1e9):
            raise BadInputError("the RescaleSlope or RescaleIntercept is invalid")

    def stored(self, words: Values) -> Values:
        if words.dtype.kind == "f":
            return words
        unused = min(self.unused_bits, 8 * words.itemsize - 1)
        if self.lowest is not None:
            mask: int = (1 << min(8 * words.itemsize - unused, 32)) - 1
            return ((words.astype(np.int64) - self.lowest) & mask) + self.lowest
        if unused and words.dtype.kind == "u":
            return words & (np.iinfo(words.dtype).max >> unused)
        return (words << unused) >> unused if unused else words

    def wrapped(self) -> "Scale":
        """A range that starts just below air holds a whole scan, however its sign is marked."""
        lowest = (_BELOW_AIR - self.intercept) / self.slope
        return replace(self, lowest=int(min(max(lowest, -40_000), 40_000)))

    def window(self, words: Values) -> NDArray[np.uint8]:
        """The lung window, with the pixels outside the scan turned into air."""
        stored = self.stored(words)
        grey = lung_window(stored, self.slope, self.intercept)
        for least, greatest in self._paddings(stored):
            if max(least * self.slope, greatest * self.slope) + self.intercept > _AIR + 20:
                matches = (stored >= least) & (stored <= greatest)
                # Tissue may hold the same value, so only runs from the left or right edge count.
                for side in (np.s_[:, :], np.s_[:, ::-1]):
                    grey[side][np.logical_and.accumulate(matches[side], axis=1)] = _AIR_GREY
        return grey

    def sample(self, slices: Sequence[Values]) -> Values:
        """A coarse grid of Hounsfield units, in which padding is NaN."""
        grids = []
        for words in slices:
            rows, columns = (max(1, side // _SAMPLE_SIDE) for side in words.shape)
            grid = self.stored(words[rows // 2 :: rows, columns // 2 :: columns]).astype(np.float64)
            for least, greatest in self._paddings(words):
                grid[(grid >= least) & (grid <= greatest)] = np.nan
            grids.append(grid)
        return np.concatenate(grids) * self.slope + self.intercept

    def _paddings(self, words: Values) -> set[tuple[float, float]]:
        """Besides the declared values, one that fills two corners: noise never does."""
        found: set[tuple[float, float]] = {self.padding} if self.padding else set()
        if min(words.shape) >= _SAMPLE_SIDE:
            patches = (words[:2, :2], words[:2, -2:], words[-2:, :2], words[-2:, -2:])
            corners = self.stored(np.array(patches)).reshape(4, 4).tolist()
            even = [values[0] for values in corners if len(set(values)) == 1]
            found.update((value, value) for value in even if even.count(value) > 1)
        return found


class Levels(NamedTuple):
    """The commonest of the dark values, and the middle of the bright ones."""

    air: float
    tissue: float
    darkest: float  # air, where a narrow field of view shows more lung than air

    @classmethod
    def of(cls, sample: Values) -> "Levels":
        values = np.sort(sample[np.isfinite(sample)].astype(np.float32))
        if not (count := len(values)):
            return cls(np.nan, np.nan, np.nan)
        dark = int(values.searchsorted((values[count // 20] + values[count * 9 // 10]) / 2))
        quarter = dark // 4
        densest = np.argmin(values[quarter:dark] - values[: dark - quarter]) if dark else 0
        tissue = values[min((dark + count) // 2, count - 1)]
        darkest = values[values.searchsorted(values[count // 200] + 70) // 2]
        return cls(float(values[densest + quarter // 2]), float(tissue), float(darkest))

    @property
    def are_hounsfield(self) -> bool:
        # A narrow field of view may show nothing darker than lung, or than fat.
        return -1130 < self.air < -30 and _FAT < self.tissue < _CONTRAST

    def refusal(self, expected: str) -> BadInputError:
        return BadInputError(
            f"the values are ambiguous: air seems to lie at {self.air:.5g} and soft tissue at "
            f"{self.tissue:.5g}, which does not fit {expected}"
        )


def find_scale(slices: Sequence[Values], claimed: Scale) -> Scale | None:
    """The one reading that puts air and soft tissue where CT has them, if there is one."""
    signs = list(_signs(slices, claimed))
    for scale in signs:
        sample = scale.sample(slices)
        # Lossy compression and resampling leave padding that has no single value.
        if Levels.of(sample).are_hounsfield or Levels.of(sample[sample > -1130]).are_hounsfield:
            return scale
    for scale in signs:
        found = [each for direction in (1, -1) if (each := _shifted(slices, scale, direction))]
        if len(found) == 1:
            return found[0]
    return None


def checked_scale(words: Values, claimed: Scale) -> Scale:
    """The true scale of a CT slice. One that shows no body cannot contradict its file."""
    if min(words.shape) < _SAMPLE_SIDE:
        return claimed
    if scale := find_scale([words], claimed):
        return scale
    sample = claimed.sample([words])
    levels = Levels.of(sample)
    bright = sample > (levels.air + levels.tissue) / 2
    is_noise = np.mean(bright[:, 1:] != bright[:, :-1]) > 0.25
    is_air = abs(levels.air - _AIR) < 60 and 0 < np.mean(sample > -700) < 0.15
    is_airless = abs(levels.air) < 150 and levels.tissue < 700 and (sample < -50).any()
    if is_noise or is_air or is_airless or not levels.air < levels.tissue:
        return claimed
    raise levels.refusal("Hounsfield units under this or any usual rescale")


def _signs(slices: Sequence[Values], claimed: Scale) -> Iterator[Scale]:
    """The claim, after the other sign if that leaves fewer values which no scanner measures."""
    dtype, wrapped = slices[0].dtype, claimed.wrapped()
    is_narrow_or_offset = claimed.unused_bits or claimed.intercept < -10_000
    could_wrap = dtype == np.uint16 or (dtype == np.int16 and is_narrow_or_offset)

    def impossible(scale: Scale) -> int:
        low, high = ((end - scale.intercept) / scale.slope for end in (_BELOW_AIR, _ABOVE_METAL))
        return sum(
            np.count_nonzero((each < low) | (each > high)) for each in map(scale.stored, slices)
        )

    stored = map(claimed.stored, slices if could_wrap else ())
    ends = [end for each in stored for end in (each.min(), each.max())]
    units = (float(end) * claimed.slope + claimed.intercept for end in ends)
    is_possible = all(_BELOW_AIR <= each <= _ABOVE_METAL for each in units)
    if not is_possible and impossible(wrapped) < impossible(claimed):
        yield wrapped
    yield claimed


def _shifted(slices: Sequence[Values], scale: Scale, direction: int) -> Scale | None:
    for slope in dict.fromkeys((direction * abs(scale.slope), direction)):
        levels = Levels.of(replace(scale, slope=slope, intercept=0).sample(slices))
        # Inverted values count down from zero, or from the top of their range.
        top = 2 ** (8 * slices[0].itemsize - scale.unused_bits) - 1
        whites = (0,) if direction > 0 else (0, top)
        for air, intercept, white in product((levels.air, levels.darkest), _INTERCEPTS, whites):
            offset, (least, most) = intercept - white * slope, _INTERCEPTS[intercept]
            if least < air + offset < most and _FAT < levels.tissue + offset < _CONTRAST:
                shifted = replace(scale, slope=slope, intercept=offset)
                return shifted if scale.lowest is None or slope < 0 else shifted.wrapped()
    return None


def window_white(slices: Sequence[Values]) -> int | None:
    """The value of white, if the values are a lung window: its soft tissue is nearly white."""
    sample = np.concatenate([each[::3, ::3] for each in slices])
    sample = sample[np.isfinite(sample)]
    if not sample.size or sample.min() < -1e-3 or (top := sample.max()) > 65535:
        return None
    white = 1 if top < 1.001 else 255 if top < 255.5 else 65535 if (sample % 256).any() else 65280
    air, tissue, _ = Levels.of(sample[:: max(1, sample.size // 5000)])
    # Scaling from the least to the greatest value leaves hardly a pixel at the top.
    is_clipped = np.mean(sample > 0.999 * top) > 0.001
    return white if is_clipped and tissue > 0.6 * white and tissue - air > white / 3 else None


def as_grey(values: Values, white: int) -> NDArray[np.uint8]:
    grey: NDArray[np.uint8] = (
        np.rint(np.nan_to_num(values * np.float32(255 / white))).clip(0, 255).astype(np.uint8)
    )
    return grey
