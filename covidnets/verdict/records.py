"""What a slice's record says before any network has read it."""

from dataclasses import astuple

from covidnets.imaging.prepare import Prepared
from covidnets.imaging.screen import ScreenLimits, refusal
from covidnets.protocol import SliceRecord
from covidnets.scans.slices import Slice


def draft_record(slice: Slice, prepared: Prepared, model: str, limits: ScreenLimits) -> SliceRecord:
    """Screen a slice. A skipped one keeps its measures, which may show where the lungs end."""
    reason = refusal(prepared.measures, limits)
    return SliceRecord(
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
