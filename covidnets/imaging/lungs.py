"""Finding the body and the lungs in a grey slice of unknown window."""

from dataclasses import dataclass

import cv2
import numpy as np

from covidnets.imaging.canvas import Grey
from covidnets.imaging.masks import (
    SQUARE,
    Mask,
    area,
    bounds,
    despeckled,
    edge_share,
    filled,
    grow,
    histogram,
    largest,
    level,
    opened,
)

# About 2 mm a pixel: enough to see the chest wall, at a tenth of the work.
WORKING_SIDE = 160
# Densities run from air (0) to soft tissue (1). Ground glass lies below this one, fat above.
_AERATED = 0.75
# Even emphysematous lung is denser than the gas in bowel, sinuses and windpipe.
_GAS = 0.045
# How much of its outline must lie on tissue for a hollow to count as inside the body.
_ENCLOSED = 0.6
_SPECK = 0.002  # of the body's area
_SMALLEST_BAY = 0.04  # of the body's area
_WHOLE_LUNG = 0.1  # of the body's area: kept even if the window or bullae make it look like gas
_BACK = 0.75  # of the body's depth: behind the bowel, where the lungs reach furthest down
_FILLS_PICTURE = 0.42  # how much of a picture's edge is tissue once it has been cropped
_CORNER_AIR = 0.1  # of a cropped picture's area


@dataclass(frozen=True)
class Anatomy:
    body: Mask  # with everything inside it
    solid: Mask  # the parts of it that hold no air
    lungs: Mask  # their aerated parts, without the larger vessels
    air: float  # the grey level of air, or of lung where none is in the picture
    tissue: float  # the grey level of soft tissue
    fills_picture: bool  # whether the body runs from edge to edge, as after cropping


def find_anatomy(grey: Grey) -> Anatomy:
    circle = _scan_circle(*grey.shape)
    dark, tissue = _levels(grey, circle)
    _, solid = cv2.threshold(grey, dark + _AERATED * (tissue - dark), 1, cv2.THRESH_BINARY)
    # Screenshots often have a line of the viewer's frame along an edge.
    fills_picture = max(edge_share(solid), edge_share(solid, 2)) > _FILLS_PICTURE
    body = _body_from_edge_to_edge(solid, circle) if fills_picture else _body_in_air(solid)

    hollows = despeckled(body & (1 - solid))
    count, labels = cv2.connectedComponents(hollows, connectivity=4)
    size = max(area(body), 1)
    shares = np.bincount(labels[hollows.view(bool)], minlength=count) / size
    keep = shares > _SPECK
    if (
        not fills_picture
        and area(around := (grow(body, 6) - grow(body, 2)) & (1 - solid)) > 0.02 * size
    ):
        air = level(grey, around, 0.4)
        core = grow(hollows, -1).view(bool)
        density = (grey[core] - air) / max(tissue - air, 1)
        # Capped, so that the blurred rim of a narrow gap cannot outweigh the air in it.
        denser = np.bincount(labels[core], np.minimum(density - _GAS, _GAS), count) > 0
        trunk = bounds(body)
        back = np.s_[trunk.top + round(_BACK * trunk.height) :]
        behind = np.bincount(labels[back][hollows[back].view(bool)], minlength=count) > 0
        keep &= denser | behind | (shares > _WHOLE_LUNG)
    return Anatomy(
        body,
        solid & body,
        keep.astype(np.uint8).take(np.asarray(labels, np.int32)),
        dark,
        tissue,
        fills_picture,
    )


def _levels(grey: Grey, circle: Mask) -> tuple[float, float]:
    """The grey levels of air and soft tissue, whatever fills the corners round the scan circle."""
    # The corners count a little, because a slice with only slivers of lung has no other air.
    below = 1.2 * histogram(grey, circle) + 0.2 * histogram(grey, 1 - circle)
    # Otsu's method: split the levels where the two classes lie furthest apart.
    total, sums = below[-1], below * np.arange(1, 257) - below.cumsum()
    apart = (sums[-1] * below - sums * total) ** 2 / (below * (total - below) + 1)
    dark = below[apart.argmax()]
    air, tissue = below.searchsorted((0.25 * dark, dark + 0.6 * (total - dark))).tolist()
    return air, tissue


def _scan_circle(height: int, width: int) -> Mask:
    shape = ((width / 2, height / 2), (0.95 * width, 0.95 * height), 0)
    return cv2.ellipse(np.zeros((height, width), np.uint8), shape, (1,), cv2.FILLED)


def _body_from_edge_to_edge(solid: Mask, circle: Mask) -> Mask:
    """All of a cropped picture but the air in its corners. Lungs may touch its edges."""
    dark = despeckled(1 - solid)
    count, labels = cv2.connectedComponents(dark, connectivity=4)
    sizes = np.bincount(labels[dark.view(bool)], minlength=count)
    # The table cuts off pieces of air that reach no corner.
    outer = np.bincount(labels[dark > circle], minlength=count)
    corners = np.bincount(labels[[0, 0, -1, -1], [0, -1, 0, -1]], minlength=count)
    is_air = (outer > 0.8 * sizes) | (corners > (sizes > _CORNER_AIR * solid.size))
    is_air[0] = False
    if not is_air.any():
        return np.ones_like(solid)
    return np.asarray((~is_air).view(np.uint8).take(np.asarray(labels, np.int32)))


def _body_in_air(solid: Mask) -> Mask:
    # Opening cuts off the table, blankets and cables, which touch the skin but are thin.
    skin = largest(opened(filled(solid, largest(solid))))
    body = filled(solid, skin)
    if not skin:
        return body
    # Where the scan circle or the picture's edge cuts into a lung, it is a bay instead of a hole.
    convex = cv2.convexHull(skin[0])
    if cv2.contourArea(convex) < (1 + _SMALLEST_BAY) * cv2.contourArea(skin[0]):
        return body
    hull = filled(body, [convex])
    bays, _ = cv2.findContours(hull - (hull & body), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    inland = cv2.erode(hull, SQUARE, borderValue=(0,))
    bays = [bay for bay in bays if len(bay) > 20]
    return body | filled(
        body, [bay for bay in bays if inland[bay[:, 0, 1], bay[:, 0, 0]].mean() > _ENCLOSED]
    )
