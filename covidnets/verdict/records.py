"""What a slice's record says before any network has read it."""

from dataclasses import astuple

from covidnets.imaging.canvas import CanvasSize, Grey
from covidnets.imaging.prepare import prepare
from covidnets.imaging.screen import ScreenLimits, refusal
from covidnets.protocol import SliceRecord
from covidnets.scans.slices import Slice


def draft_record(
    slice: Slice, model: str, size: CanvasSize, limits: ScreenLimits
) -> tuple[SliceRecord, Grey]:
    """Crop and screen a slice. A skipped one is measured too: it may show where the lungs end."""
    prepared = prepare(slice, size)
    reason = refusal(prepared.measures, limits)
    record = SliceRecord(
        "skipped" if reason else "ok",
        model,
        reason,
        lung=round(min(prepared.measures.lung, 1.0), 4),
        balance=round(prepared.measures.balance, 4),
        study=slice.study,
        series=slice.series,
        position=slice.position,
        thickness=slice.thickness,
        crop=None if reason else astuple(prepared.crop),
        box=None if reason else astuple(prepared.box),
    )
    return record, prepared.canvas
