"""Measuring how much a crop looks like an axial chest CT slice in a lung window."""

from dataclasses import replace

import cv2
import numpy as np

from covidnets.imaging.canvas import Box, Grey
from covidnets.imaging.lungs import Anatomy
from covidnets.imaging.masks import (
    SQUARE,
    Mask,
    area,
    bounds,
    filled,
    grow,
    histogram,
    level,
    outlines,
)
from covidnets.imaging.screen import NO_LUNG, ORDINARY, Measures

_ROWS, _COLUMNS = 8, 16
_Y, _X = np.meshgrid(*((np.arange(n) + 0.5) * 2 / n - 1 for n in (_ROWS, _COLUMNS)), indexing="ij")
_CORNERS = np.abs(_X) ** 2.5 + np.abs(_Y) ** 2.5 > 1.1
_MIDDLE = slice(6, 10)
_SLIVER_SIGN = 1.2
# Of the body. Apexes and bases have vessels too fine for a small or soft picture.
_SMALL_LUNGS = 0.15
# Of the picture. A body that covers more shows no outline, and may be a page with marks on it.
_WHOLE_PICTURE = 0.96
# A head, whose sinuses have no vessels either, is deeper than it is wide.
_HEAD_BREADTH = 0.97


def measure(view: Grey, anatomy: Anatomy, chest: Box, colour: float) -> Measures:
    """`view` shows the part `chest` of the anatomy's masks, at a scale of its own."""
    smooth = np.asarray(cv2.GaussianBlur(view, (5, 5), 1))
    darkest, brightest, *_ = cv2.minMaxLoc(smooth)
    if not area(anatomy.lungs):
        return replace(NO_LUNG, greyness=1 - colour, contrast=brightest - darkest)

    size = view.shape[::-1]
    aerated = cv2.resize(anatomy.lungs[chest.region], size)
    shapes = outlines(aerated)
    lungs = filled(aerated, shapes)
    tissue = cv2.subtract(cv2.resize(anatomy.solid[chest.region], size), lungs)
    wall = grow(tissue, -2)
    # Every difference of grey levels is relative to this one, so the window does not matter.
    step = max(anatomy.tissue - level(view, aerated, 0.25), 1)
    # Ground glass brightens the lungs, but makes the chest wall no less even.
    span = max(step, 0.55 * anatomy.tissue)
    slope = np.asarray(cv2.morphologyEx(smooth, cv2.MORPH_GRADIENT, SQUARE))
    rim = grow(lungs, 2) - lungs

    core = grow(lungs, -3)
    # A sliver of lung has no inside, and is itself a dark detail.
    is_sliver = area(core) < max(30, 0.15 * area(lungs))
    core = lungs if is_sliver else core
    background = _median(view)
    brighter = cv2.mean(cv2.subtract(view, background), core)[0]
    darker = cv2.mean(cv2.subtract(background, view), core)[0]

    samples = cv2.resize(aerated, (4 * _COLUMNS, 4 * _ROWS)) * 255
    grid = cv2.resize(samples, (_COLUMNS, _ROWS), interpolation=cv2.INTER_AREA) / 255
    profile = (grid.sum(axis=0) + 1e-9).tolist()
    counts = histogram(smooth, wall)
    low, high = counts.searchsorted((0.2 * counts[-1], 0.8 * counts[-1])).tolist()
    body = bounds(anatomy.body)
    trunk, trunk_area = anatomy.body[body.region], area(anatomy.body)
    lung, ends = _lung_shares(anatomy.lungs[body.region], trunk_area)
    pieces = sorted(map(cv2.contourArea, shapes))
    found = Measures(
        greyness=1 - colour,
        contrast=min(brightest - darkest, step),
        lung=lung,
        placement=lung + 6 * ends,
        breadth=body.width / body.height,
        depth=body.height / body.width,
        symmetry=area(trunk & trunk[:, ::-1]) / trunk_area,
        brightness=anatomy.tissue,
        highlights=1 - (brightest - anatomy.tissue) / step,
        evenness=1 - (high - low) / span,
        smoothness=1 - level(slope, wall) / span,
        pleura=level(slope, grow(lungs, 1) - grow(lungs, -1), 0.75) / step,
        enclosure=area(rim & tissue) / max(area(rim), 1),
        wholeness=sum(pieces[-2:]) / max(sum(pieces), 1),
        mediastinum=1 - min(profile[_MIDDLE]) / max(*profile, 0.3 * _ROWS),
        spine=1 - min((grid[-2, _MIDDLE] + grid[-1, _MIDDLE]).tolist()) / 2,
        flanks=sum(profile[1:6] + profile[10:15]) / sum(profile),
        balance=min(sum(profile[:8]), sum(profile[8:])) / sum(profile),
        roundness=float(1 - grid[_CORNERS].mean()),
        vessels=brighter / step,
        vessel_sign=_SLIVER_SIGN if is_sliver else (brighter + 0.05) / (darker + 0.05),
    )
    is_trunk = trunk_area < _WHOLE_PICTURE * anatomy.body.size and found.breadth > _HEAD_BREADTH
    if is_trunk and area(anatomy.lungs) < _SMALL_LUNGS * trunk_area:
        return replace(found, vessels=ORDINARY.vessels, vessel_sign=ORDINARY.vessel_sign)
    return found


def _median(view: Grey) -> Grey:
    """OpenCV's 5x5 median is six times as fast when rows hold whole vectors, plus its border."""
    width = view.shape[1]
    padded = cv2.copyMakeBorder(view, 0, 0, 0, (4 - width) % 32, cv2.BORDER_REPLICATE)
    return np.asarray(cv2.medianBlur(padded, 5), np.uint8)[:, :width]


def _lung_shares(lungs: Mask, body_area: int) -> tuple[float, float]:
    """Of the body: all lung, and that where the lungs end.

    Lung reaches the back, whereas gas in the bowel and the sinuses lies in front.
    """
    apex, middle, back = (round(depth * len(lungs)) for depth in (0.4, 0.55, 0.65))
    side = lungs.shape[1] // 4
    bases, apexes = area(lungs[back:]), area(lungs[apex:back, side : -side or None])
    weighted = 0.22 * area(lungs) + 0.39 * (area(lungs[middle:]) + bases)
    return weighted / body_area, (bases + apexes) / body_area
