"""Studies with chosen answers, so that a test knows what their reports must show."""

import numpy as np

from covidnets.client.results import SliceResult, StudyResult
from covidnets.protocol import ModelInfo, SliceRecord
from covidnets.scans.sources import find_sources

CLASSES = ("covid", "healthy", "other")
MODEL = ModelInfo("0123456789ab", 1, "fused-cpu", CLASSES, (256, 384), (), None)
# The crop was doubled in size, and lies 32 pixels from the canvas's left edge.
CROP, BOX = (100, 200, 128, 160), (0, 32, 256, 320)
# The row and column on the slice of the one cell that favours an ill slice's class.
PEAK = 100 + 80 / 2, 200 + (304 - 32) / 2


def answer(source, label):
    position = source.header.position
    if label == "skipped":
        return SliceResult(source, SliceRecord("skipped", MODEL.id, "no lung", position=position))
    maps = np.zeros((3, 8, 12), np.float32)
    maps[CLASSES.index(label), 2, 9] = 5
    opacity_map = np.zeros((8, 12), np.float32)
    opacity_map[5, 3] = 2
    record = SliceRecord(
        "ok",
        MODEL.id,
        label=label,
        probabilities={name: 0.88 if name == label else 0.06 for name in CLASSES},
        opacity_percent=0 if label == "healthy" else 30,
        position=position,
        crop=CROP,
        box=BOX,
    )
    return SliceResult(source, record, activation_maps=maps, opacity_map=opacity_map)


def study_of(path, labels=None, label="covid", keys=(0,), **fields):
    """The slices at `path`, feet first. `labels` maps indices to what differs from `label`."""
    slices = tuple(
        answer(source, (labels or {}).get(index, label))
        for index, source in enumerate(find_sources([path]))
    )
    defaults = {"uncertain_because": (), "opacity_percent": 12.5, "length_mm": 72.0}
    return StudyResult(
        id="series",
        path=str(path),
        label=label,
        probabilities={name: 0.9 if name == label else 0.05 for name in CLASSES},
        calibrated=False,
        unreadable_files=0,
        key_slices=tuple(slices[index] for index in keys),
        slices=slices,
        **defaults | fields,
    )
