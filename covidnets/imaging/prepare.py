"""Cropping a slice as the training slices are cropped, and putting it on the canvas."""

from dataclasses import dataclass

from covidnets.imaging.canvas import Box, CanvasSize, Grey, fit
from covidnets.imaging.lungs import bounds, find_anatomy
from covidnets.imaging.screen import Measures
from covidnets.imaging.slices import Slice


@dataclass(frozen=True)
class Prepared:
    canvas: Grey
    box: Box  # where the crop lies on the canvas
    crop: Box  # where it lies in the slice
    measures: Measures


def prepare(slice: Slice, size: CanvasSize) -> Prepared:
    grey = slice.grey
    anatomy = find_anatomy(grey)
    crop = bounds(anatomy.lungs)
    if not crop.width or anatomy.body.mean() > 0.8:
        crop = Box(0, 0, *grey.shape)
    canvas, box = fit(grey[crop.region], size)
    return Prepared(canvas, box, crop, Measures(float(anatomy.lungs.mean())))
