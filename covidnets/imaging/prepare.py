"""Cropping a slice as the training slices are cropped, and putting it on the canvas."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from covidnets.imaging.canvas import Box, CanvasSize, Grey, fit
from covidnets.imaging.grain import smoothed
from covidnets.imaging.lungs import WORKING_SIDE, Anatomy, find_anatomy
from covidnets.imaging.masks import area, bounds, edge_share, filled, largest, opened, shrink
from covidnets.imaging.measures import measure
from covidnets.imaging.screen import Measures
from covidnets.imaging.window import brightened
from covidnets.scans.slices import Slice

_ABOVE_AIR = 0.5  # of the brightest grey level

# As in the training slices, relative to the width of both lungs.
_MARGIN = 0.033
_USUAL_HEIGHT, _LEAST_HEIGHT = 0.68, 0.42
# How far the narrower lung reaches from the midline, at least, relative to the wider one.
_SYMMETRY = 0.85


@dataclass(frozen=True)
class Prepared:
    canvas: Grey
    box: Box  # where the crop lies on the canvas
    crop: Box  # where it lies in the slice
    measures: Measures


def prepare(slice: Slice, size: CanvasSize) -> Prepared:
    """Crop to the lungs. A slice that is cropped already, or shows none, stays whole."""
    cv2.setNumThreads(1)  # The networks need the cores, and these pictures are tiny.
    grey = slice.grey
    picture = _without_air(grey)
    small = shrink(grey[picture.region], WORKING_SIDE)
    if _has_margin(grey[picture.region]) and (on_page := _picture_on_page(small)):
        picture = _scaled(on_page, small, picture)
        small = shrink(grey[picture.region], WORKING_SIDE)
    anatomy = find_anatomy(small)
    chest = _chest(anatomy)
    crop = _scaled(chest, small, picture)
    canvas, box = fit(brightened(grey[crop.region], anatomy.air, anatomy.tissue), size)
    canvas[box.region] = smoothed(canvas[box.region], size)
    view = small if crop == picture else shrink(grey[crop.region], WORKING_SIDE)
    return Prepared(canvas, box, crop, measure(view, anatomy, chest, slice.colour))


def _without_air(grey: Grey) -> Box:
    """The box round all that is brighter than air, so that more air cannot move the crop."""
    return bounds((grey >= math.ceil(_ABOVE_AIR * int(grey.max()))).view(np.uint8))


def _scaled(box: Box, small: Grey, onto: Box) -> Box:
    """Where a part of `small` lies in the slice, given that all of it lies at `onto`."""
    down, across = onto.height / small.shape[0], onto.width / small.shape[1]
    height, width = round(box.height * down), round(box.width * across)
    top, left = int(box.top * down), int(box.left * across)
    return Box(onto.top + top, onto.left + left, height, width)


def _has_margin(grey: Grey) -> bool:
    """Whether the top or the left edge is plain, which air, with its noise, is not."""
    return any(int(edge.max()) - int(edge.min()) <= 2 for edge in (grey[0], grey[:, 0]))


def _picture_on_page(small: Grey) -> Box | None:
    """A rectangle inside plain margins, as in a saved figure or a letterboxed screenshot."""
    printed = (cv2.absdiff(small, np.full_like(small, small[0, 0])) > 3).view(np.uint8)
    if edge_share(printed) > 0.6:
        return None
    picture = filled(printed, largest(opened(printed)))
    box = bounds(picture)
    if min(box.height, box.width) < 16 or edge_share(picture[box.region], 1) < 0.85:
        return None
    # The outermost pixels are blended with the margin.
    return Box(box.top + 1, box.left + 1, box.height - 2, box.width - 2)


def _chest(anatomy: Anatomy) -> Box:
    """The box round both lungs, with the parts that consolidation hides."""
    whole = Box(0, 0, *anatomy.body.shape)
    lungs, body = bounds(anatomy.lungs), bounds(anatomy.body)
    if not lungs.width:
        return whole

    # A lung without air lies opposite the other one.
    depths = cv2.reduce(anatomy.body, 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S)[0]
    midline = float(depths @ np.arange(whole.width)) / area(anatomy.body) + 0.5
    reach = max(midline - lungs.left, lungs.left + lungs.width - midline)
    left = min(lungs.left, midline - _SYMMETRY * reach)
    right = max(lungs.left + lungs.width, midline + _SYMMETRY * reach)

    # Lungs that look too flat may go on, without air, up to a wall as thick as that at the side.
    gaps = lungs.left - body.left, body.left + body.width - lungs.left - lungs.width
    wall = max(min(gaps), 0.1 * reach)
    trunk = bounds(anatomy.body[:, int(midline), None])
    above = max(0, lungs.top - trunk.top - wall)
    below = max(0, trunk.top + trunk.height - lungs.top - lungs.height - wall)
    missing = max(0, _USUAL_HEIGHT * (right - left) - lungs.height)
    used = min(1, missing / max(above + below, 1))
    top, bottom = lungs.top - used * above, lungs.top + lungs.height + used * below
    flatness = max(0, _LEAST_HEIGHT * (right - left) - (bottom - top))
    top, bottom = top - flatness / 2, bottom + flatness / 2

    margin = _MARGIN * (right - left)
    row, column = max(0, round(top - margin)), max(0, round(left - margin))
    height = min(whole.height, math.ceil(bottom + margin)) - row
    width = min(whole.width, math.ceil(right + margin)) - column
    # Someone who has cropped a slice may have seen lung where we see none: leave their crop.
    picture = whole.height * whole.width
    is_all_body = area(anatomy.body) > 0.88 * picture
    if height * width > picture * (
        0.45 if is_all_body else 0.72 if anatomy.fills_picture else 0.85
    ):
        return whole
    return Box(row, column, height, width)
