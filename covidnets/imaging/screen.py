"""Turning away what is not an axial chest CT slice that shows lung.

The networks would label anything. A slice passes when no measure lies below its limit, and when
all of them together do not fall too far short of an ordinary slice: disease makes a chest unusual
in a few ways, while other pictures are unusual in many.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

_COLOUR = "a colour picture, not a CT slice"
_BLANK = "a blank image, or one without the contrast of lung"
_NO_LUNG = "no lung found: not a chest CT slice, or one above or below the lungs"
_NOT_CT = "does not look like a CT slice in a lung window"
_NOT_CHEST = "does not look like an axial slice of the chest"
_REFUSED_SHARE = 0.01
# Room beyond the worst validation slice that is kept, as a shortfall.
_MARGIN = 0.15


def _measure(limit: float, ordinary: float, reason: str) -> float:
    """The lowest value that passes, the one from which a slice is ordinary, and why less fails."""
    return field(default=limit, metadata={"check": (ordinary, reason)})


@dataclass(frozen=True)
class Measures:
    """What the screen looks at. Higher is more like a chest."""

    # The share of pixels without colour.
    greyness: float = _measure(0.8, 0.97, _COLOUR)
    # Grey levels from lung to soft tissue.
    contrast: float = _measure(42.0, 90.0, _BLANK)
    # Aerated lung over the body's area, with the front counting less.
    lung: float = _measure(0.003, 0.005, _NO_LUNG)
    # The same, with much more weight where the apexes and bases lie and the bowel does not.
    placement: float = _measure(0.02, 0.04, _NO_LUNG)
    # The body's width over its depth.
    breadth: float = _measure(0.77, 1.0, _NOT_CHEST)
    # Its depth over its width.
    depth: float = _measure(0.3, 0.48, _NOT_CHEST)
    # The share of the body that its mirror image covers.
    symmetry: float = _measure(0.6, 0.9, _NOT_CHEST)
    # The grey level of soft tissue.
    brightness: float = _measure(70.0, 160.0, _NOT_CT)
    # How little anything outshines it, as bone does in other windows.
    highlights: float = _measure(-0.3, 0.8, _NOT_CT)
    # How little its level varies from place to place.
    evenness: float = _measure(0.5, 0.85, _NOT_CT)
    # How little it varies from pixel to pixel.
    smoothness: float = _measure(0.84, 0.92, _NOT_CT)
    # How sharp the edge of the lungs is.
    pleura: float = _measure(0.28, 0.58, _NOT_CT)
    # How much of that edge lies on tissue.
    enclosure: float = _measure(0.72, 0.88, _NOT_CHEST)
    # The share of lung in its two largest pieces.
    wholeness: float = _measure(0.2, 0.85, _NOT_CHEST)
    # How clearly tissue parts the lungs.
    mediastinum: float = _measure(0.35, 0.85, _NOT_CHEST)
    # How free of lung the back of the midline is.
    spine: float = _measure(0.57, 0.98, _NOT_CHEST)
    # The share of lung that lies to the left and right.
    flanks: float = _measure(0.47, 0.7, _NOT_CHEST)
    # The share of lung on the side that has less. One lung may be missing, or hold no air.
    balance: float = _measure(-0.35, 0.28, _NOT_CHEST)
    # How free of lung the crop's corners are.
    roundness: float = _measure(0.6, 0.96, _NOT_CHEST)
    # How much bright detail the lungs hold.
    vessels: float = _measure(0.004, 0.016, _NOT_CT)
    # Their bright detail over their dark detail. Noise has both alike.
    vessel_sign: float = _measure(0.66, 1.25, _NOT_CT)


@dataclass(frozen=True)
class ScreenLimits(Measures):
    """The lowest value of each measure that passes, and the highest sum of shortfalls."""

    shortfall: float = 1.25


_CHECKS: dict[str, tuple[float, str]] = {f.name: f.metadata["check"] for f in fields(Measures)}
ORDINARY = Measures(**{name: ordinary for name, (ordinary, _) in _CHECKS.items()})
NO_LUNG = Measures(**dict.fromkeys(_CHECKS, 0.0))


def refusal(measures: Measures, limits: ScreenLimits) -> str | None:
    """Why the slice does not look like a chest CT with lung, or None if it does."""
    for name, (_, reason) in _CHECKS.items():
        if getattr(measures, name) < getattr(limits, name):
            return reason
    if sum(_shortfalls(measures, limits)) > limits.shortfall:
        return "does not look like an axial chest CT slice in a lung window"
    return None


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
    for name, (ordinary, _) in _CHECKS.items():
        floor, worst = getattr(default, name), min(getattr(each, name) for each in kept)
        floors[name] = float(min(floor, worst - _MARGIN * (ordinary - floor)))
    limits = replace(default, **floors)
    worst = max(sum(_shortfalls(each, limits)) for each in kept)
    return replace(limits, shortfall=float(max(default.shortfall, worst + _MARGIN)))


def _shortfalls(measures: Measures, limits: ScreenLimits) -> list[float]:
    """For each measure, 0 if it is ordinary and 1 at its limit."""
    return [
        max(0.0, ordinary - getattr(measures, name)) / max(ordinary - getattr(limits, name), 1e-9)
        for name, (ordinary, _) in _CHECKS.items()
    ]
