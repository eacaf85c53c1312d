"""What the networks saw on a slice: its picture, and their maps placed on it."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covidnets.client.results import SliceResult, StudyResult
from covidnets.errors import RefusedError
from covidnets.protocol import HEALTHY, ModelInfo
from covidnets.scans.reading import Slice, read_slice

OPACITY_CAVEAT = "The opacity estimate was learnt from COVID-19 only."
TINT = (255, 96, 0)
FULL_TINT = 0.55
# A lead of this many logits gets the full tint, so that faint evidence is not blown up.
_STRONG_LEAD = 2.0

# How strongly to tint each cell of a coarse grid over the canvas, from 0 to 255.
Tint = NDArray[np.uint8]


def read_again(result: SliceResult) -> Slice | None:
    """None if the file is damaged, or is no longer the one that was classified."""
    try:
        return read_slice(result.source.read())
    except RefusedError:
        return None


def is_sided(found: Slice, result: SliceResult) -> bool:
    """Whether left and right are known. The listener has pictures stand in for deleted scans."""
    stands_in = found.position is None and result.source.header.position is not None
    return found.sided or stands_in


def suspected_class(result: SliceResult, study: StudyResult) -> str:
    """The disease to show evidence for: the study's, or in a healthy study the slice's own."""
    if study.leading_class != HEALTHY or not result.probabilities:
        return study.leading_class
    diseases = {name: share for name, share in result.probabilities.items() if name != HEALTHY}
    return max(diseases, key=diseases.__getitem__)


def evidence(result: SliceResult, label: str, model: ModelInfo) -> Tint:
    """How far `label` leads the other classes."""
    maps, index = result.activation_maps, model.classes.index(label)
    assert maps is not None
    return tint_of((maps[index] - np.delete(maps, index, 0).max(0)) / _STRONG_LEAD)


def tint_of(strength: NDArray[np.float32]) -> Tint:
    share = strength.clip(0) / max(strength.max(), 1)
    return np.asarray(255 * share**2 + 0.5, np.uint8)


def map_window(result: SliceResult, model: ModelInfo) -> tuple[float, float, float, float]:
    """The left, top, width and height, as shares of a map, of the part that covers the crop."""
    assert result.record.box is not None
    (top, left, height, width), (rows, columns) = result.record.box, model.canvas
    return left / columns, top / rows, width / columns, height / rows


def tinted(picture: Image.Image, tint: Tint, result: SliceResult, model: ModelInfo) -> Image.Image:
    assert result.record.crop is not None
    top, left, height, width = result.record.crop
    x, y, across, down = map_window(result, model)
    rows, columns = tint.shape
    window = x * columns, y * rows, min(x + across, 1) * columns, min(y + down, 1) * rows
    mask = Image.fromarray(tint).resize((width, height), Image.Resampling.BICUBIC, window)
    coloured = picture.convert("RGB")
    coloured.paste(TINT, (left, top), mask.point(lambda level: round(level * FULL_TINT)))
    return coloured


def image_name(result: SliceResult) -> str | None:
    """As a PACS viewer would number the slice."""
    if result.source.frame is not None:
        return f"Frame {result.source.frame}"
    number = result.source.header.instance_number
    return None if number is None else f"Image {number}"


def coverage(study: StudyResult) -> str:
    length = "" if study.length_mm is None else f", covering {study.length_mm:.0f} mm"
    return f"{study.classified_slices} of {len(study.slices)} slices classified{length}"
