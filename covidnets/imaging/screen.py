"""Turning away what is not an axial chest CT slice that shows lung.

The networks would label anything. A slice passes when no measure lies below its limit, and when
all of them together do not fall too far short of an ordinary slice: disease makes a chest unusual
in a few ways, while other pictures are unusual in many.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from covidnets.errors import SkippedError


@dataclass(frozen=True)
class Measures:
    """What the screen looks at. Higher is more like a chest, and zero where no lung was found."""

    greyness: float = 0.0  # the share of pixels without colour
    contrast: float = 0.0  # grey levels from lung to soft tissue
    lung: float = 0.0  # aerated lung over the body's area, with the front counting less
    breadth: float = 0.0  # the body's width over its depth
    brightness: float = 0.0  # the grey level of soft tissue
    highlights: float = 0.0  # how little anything outshines it, as bone does in other windows
    evenness: float = 0.0  # how little the level of soft tissue varies from place to place
    smoothness: float = 0.0  # how little it varies from pixel to pixel
    pleura: float = 0.0  # how sharp the edge of the lungs is
    enclosure: float = 0.0  # how much of that edge lies on tissue
    wholeness: float = 0.0  # the share of lung in its two largest pieces
    mediastinum: float = 0.0  # how clearly tissue parts the lungs
    spine: float = 0.0  # how free of lung the back of the midline is
    flanks: float = 0.0  # the share of lung that lies to the left and right
    balance: float = 0.0  # the share of lung on the side that has less
    roundness: float = 0.0  # how free of lung the crop's corners are
    vessels: float = 0.0  # how much bright detail the lungs hold
    vessel_sign: float = 0.0  # their bright detail over their dark detail; noise has both alike


@dataclass(frozen=True)
class ScreenLimits:
    """The lowest value of each measure that passes, and the highest sum of shortfalls."""

    greyness: float = 0.8
    contrast: float = 42.0
    lung: float = 0.02
    breadth: float = 0.82
    brightness: float = 85.0
    highlights: float = -0.3
    evenness: float = 0.6
    smoothness: float = 0.9
    pleura: float = 0.42
    enclosure: float = 0.7
    wholeness: float = 0.3
    mediastinum: float = 0.42
    spine: float = 0.8
    flanks: float = 0.57
    balance: float = -0.05  # One lung may be missing, or hold no air.
    roundness: float = 0.62
    vessels: float = 0.0045
    vessel_sign: float = 0.68
    shortfall: float = 2.2


_NO_LUNG = "no lung found: not a chest CT slice, or one above or below the lungs"
_NOT_CT = "does not look like a CT slice in a lung window"
_NOT_CHEST = "does not look like an axial slice of the chest"

# For each measure, the value from which a slice is ordinary, and the reason given below its limit.
_RULES = {
    "greyness": (0.97, "a colour picture, not a CT slice"),
    "contrast": (90.0, "a blank image, or one without the contrast of lung"),
    "lung": (0.05, _NO_LUNG),
    "breadth": (1.05, _NOT_CHEST),
    "brightness": (190.0, _NOT_CT),
    "highlights": (0.6, _NOT_CT),
    "evenness": (0.8, _NOT_CT),
    "smoothness": (0.945, _NOT_CT),
    "pleura": (0.62, _NOT_CT),
    "enclosure": (0.95, _NOT_CHEST),
    "wholeness": (0.95, _NOT_CHEST),
    "mediastinum": (0.85, _NOT_CHEST),
    "spine": (0.98, _NOT_CHEST),
    "flanks": (0.77, _NOT_CHEST),
    "balance": (0.25, _NOT_CHEST),
    "roundness": (0.95, _NOT_CHEST),
    "vessels": (0.018, _NOT_CT),
    "vessel_sign": (1.7, _NOT_CT),
}
_REFUSED_SHARE = 0.01
# Room beyond the worst validation slice that is kept, as a shortfall.
_MARGIN = 0.15


def refusal(measures: Measures, limits: ScreenLimits) -> str | None:
    """Why the slice does not look like a chest CT with lung, or None if it does."""
    for name, (_, reason) in _RULES.items():
        if getattr(measures, name) < getattr(limits, name):
            return reason
    if sum(_shortfalls(measures, limits)) > limits.shortfall:
        return "does not look like an axial chest CT slice in a lung window"
    return None


def screen(measures: Measures, limits: ScreenLimits) -> None:
    if reason := refusal(measures, limits):
        raise SkippedError(reason)


def passes(measures: Measures, limits: ScreenLimits) -> bool:
    return refusal(measures, limits) is None


def fit_limits(measures: Sequence[Measures]) -> ScreenLimits:
    """Widen the default limits until at most 1% of these slices are turned away.

    Limits never narrow, because one hospital's slices vary less than those the screen will meet.
    """
    default = ScreenLimits()

    def oddness(each: Measures) -> float:
        shortfalls = _shortfalls(each, default)
        return max(*shortfalls, sum(shortfalls) / default.shortfall)

    kept = sorted(measures, key=oddness)[: len(measures) - int(_REFUSED_SHARE * len(measures))]
    if not kept:
        return default
    floors = {}
    for name, (ordinary, _) in _RULES.items():
        floor, worst = getattr(default, name), min(getattr(each, name) for each in kept)
        floors[name] = float(min(floor, worst - _MARGIN * (ordinary - floor)))
    limits = replace(default, **floors)
    worst = max(sum(_shortfalls(each, limits)) for each in kept)
    return replace(limits, shortfall=float(max(default.shortfall, worst + _MARGIN)))


def _shortfalls(measures: Measures, limits: ScreenLimits) -> list[float]:
    """For each measure, 0 if it is ordinary and 1 at its limit."""
    return [
        max(0.0, ordinary - getattr(measures, name)) / max(ordinary - getattr(limits, name), 1e-9)
        for name, (ordinary, _) in _RULES.items()
    ]
