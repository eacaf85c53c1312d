"""Records of made-up studies, and of real ones with made-up probabilities."""

import numpy as np
from msgspec.structs import replace

from covidnets.protocol import Member, ModelInfo, SliceRecord
from covidnets.verdict.rule import StudyRule, decide

CLASSES = ("covid", "healthy", "other")
COVID, HEALTHY, OTHER = (0.9, 0.05, 0.05), (0.03, 0.9, 0.07), (0.05, 0.05, 0.9)
MODEL = ModelInfo("m", 1, "fused-cpu", CLASSES, (64, 96), (Member("a", "a", ""),) * 2, None)
ERROR = SliceRecord("error", "", reason="damaged")
# Millimetres above the lungs' base, the aerated share of the body there, and the crop's width.
PROFILE = np.array(
    [
        (0, 0, 280),
        (25, 0.07, 300),
        (60, 0.22, 300),
        (190, 0.17, 260),
        (225, 0.09, 210),
        (250, 0, 150),
    ]
)


def showing(record, shares):
    return replace(record, member_probabilities=(tuple(shares),) * 2)


def skipped(record, lung=0.0):
    return SliceRecord("skipped", "m", position=record.position, lung=lung, balance=0.0)


def scan(step, start=-60, stop=290, shows=lambda position: HEALTHY):
    records = []
    for position in np.arange(start, stop, step, float).tolist():
        lung, width = (float(np.interp(position, PROFILE[:, 0], PROFILE[:, n])) for n in (1, 2))
        crop = (0, 0, 200, round(width))
        record = SliceRecord("ok", "m", lung=lung, balance=0.44, position=position, crop=crop)
        records.append(showing(record, shows(position)) if lung > 0.01 else skipped(record))
    return records


def folder(slices):
    """Pictures that were cropped to the lungs, and so all hold about as much."""
    return [
        showing(SliceRecord("ok", "m", lung=0.3 + row / 1e4, balance=0.44, crop=(0, 0, 9, 9)), each)
        for row, each in enumerate(slices)
    ]


def judge(records, rule=None):
    return decide(records, MODEL, rule or StudyRule())
