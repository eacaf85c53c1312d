"""A class activation map, drawn on the slice that it came from."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covidnets.client.results import SliceResult
from covidnets.imaging.canvas import Box
from covidnets.protocol import ModelInfo
from covidnets.scans.reading import read_slice

_TINT = np.array([255, 96, 0])
_MAX_OPACITY = 0.55
# A lead of this many logits gets the full tint, so that faint evidence is not blown up.
_STRONG_LEAD = 2.0


def heat(
    result: SliceResult, label: str, model: ModelInfo, shape: tuple[int, ...]
) -> NDArray[np.float32]:
    """From 0 to 1 over the upright slice: how far `label` leads the other classes there."""
    maps, record = result.activation_maps, result.record
    assert maps is not None
    assert record.crop is not None
    assert record.box is not None
    index = model.classes.index(label)
    lead = maps[index] - np.delete(maps, index, 0).max(0)
    crop, box = Box(*record.crop), Box(*record.box)
    on_canvas = Image.fromarray(lead).resize(model.canvas[::-1], Image.Resampling.BICUBIC)
    in_box = Image.fromarray(np.asarray(on_canvas)[box.region])
    found = np.zeros(shape, np.float32)
    found[crop.region] = in_box.resize((crop.width, crop.height), Image.Resampling.BILINEAR)
    return np.asarray(found.clip(0) / max(found.max(), _STRONG_LEAD), np.float32)


def overlay(result: SliceResult, label: str, model: ModelInfo) -> tuple[Image.Image, Image.Image]:
    """The slice as it was read, and the same with the evidence for `label` tinted."""
    grey = read_slice(result.source.read()).grey
    opacity = _MAX_OPACITY * heat(result, label, model, grey.shape)[..., None] ** 2
    tinted = grey[..., None] * (1 - opacity) + _TINT * opacity
    return Image.fromarray(grey), Image.fromarray(tinted.round().astype(np.uint8))
