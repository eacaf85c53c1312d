"""One study as a viewer in a single HTML file."""

import hashlib
import io
import json
import logging
from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
import numpy as np
from markupsafe import Markup
from PIL import Image

from covidnets.client.results import SliceResult, StudyResult
from covidnets.protocol import HEALTHY, ModelInfo
from covidnets.reports import overlay
from covidnets.reports.formats import NOTICE
from covidnets.text import printable

log = logging.getLogger(__name__)

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#f07f2e", "#1fbf92", "#56b4e9", "#cc79a7", "#e6c700", "#0072b2")
_MOST_PICTURES = 600
_LARGEST_PICTURE = (512, 512)
# Base64 adds a third, so 300 slices take under 10 MB. Fewer slices share the same room.
_BYTES_A_PICTURE, _ROOM_FOR_PICTURES = 22_000, 300
# JPEG quality and shrinking, best first. The last fits even pure noise.
_GRADES = (*((quality, 1) for quality in (90, 82, 75, 65, 55, 45, 35, 25)), (50, 2), (50, 4))
_DATA_START = '<script id="slices" type="application/json">'


def as_html(study: StudyResult, model: ModelInfo) -> str:
    shown = _to_show(study)
    positions = np.array([_position(result) for result in shown], float)
    measured = bool(np.ptp(positions) > 0)
    if measured:  # Viewers start at the head.
        shown, positions = shown[::-1], positions[::-1]
    along = positions.max() - positions if measured else np.arange(len(shown))
    across = along / along.max() if along.max() else [0.5]

    encoder = _Encoder(len(shown))
    slices = [
        _entry(result, study, model) | _picture(result, encoder) | {"x": round(float(x), 4)}
        for result, x in zip(shown, across, strict=True)
    ]
    if lost := sum("maps" in each and "jpeg" not in each for each in slices):
        log.warning("a report lacks %d pictures: their files have changed or gone", lost)
    return _template().render(
        study=study,
        header=study.header,
        model=model,
        slices=slices,
        # Only "<" can end a script element. Jinja's `tojson` takes several times as long.
        data=Markup(msgspec.json.encode(slices).replace(b"<", rb"\u003c").decode()),
        lost=lost,
        span_mm=along.max() if measured else None,
        coverage=overlay.coverage(study),
        colours={name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(model.classes)},
    )


def pictures_in(page: str) -> dict[str, tuple[bytes, tuple[int, int]]]:
    """A report's JPEG pictures by path, each with the width and height that it stands for."""
    slices, _ = json.JSONDecoder().raw_decode(page.partition(_DATA_START)[2] or "[]")
    return {
        each["path"]: (b64decode(each["jpeg"]), tuple(each["size"]))
        for each in slices
        if "jpeg" in each
    }


def _to_show(study: StudyResult) -> Sequence[SliceResult]:
    """Every slice, or in a very long series the most suspicious of each short run."""

    def suspicion(result: SliceResult) -> tuple[bool, float]:
        unexpected = result.label not in (None, HEALTHY, study.leading_class)
        return unexpected, 1 - (result.probabilities or {}).get(HEALTHY, 0.5)

    run = -(-len(study.slices) // _MOST_PICTURES)
    starts = range(0, len(study.slices), run)
    chosen = {max(study.slices[at : at + run], key=suspicion) for at in starts}
    return [result for result in study.slices if result in chosen or result in study.key_slices]


def _position(result: SliceResult) -> float | None:
    known = result.record.position
    return result.source.header.position if known is None else known


def _entry(result: SliceResult, study: StudyResult, model: ModelInfo) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "path": printable(result.path),
        "name": overlay.image_name(result),
        "position": _position(result),
        "key": result in study.key_slices,
    }
    if result.status != "ok":
        return entry | {"mark": "skipped", "reason": result.reason}
    diseases = [name for name in model.classes if name != HEALTHY]
    tints = {name: overlay.evidence(result, name, model) for name in diseases}
    if result.opacity_map is not None:
        tints[""] = overlay.tint_of(result.opacity_map)
    contradicts = result.label != study.leading_class
    return entry | {
        "mark": "contradicting" if contradicts else "agreeing",
        "label": result.label,
        "probabilities": result.probabilities,
        "opacity": result.record.opacity_percent,
        "suspected": result.label
        if result.label in diseases
        else overlay.suspected_class(result, study),
        "maps": {name: b64encode(tint.tobytes()).decode() for name, tint in tints.items()},
        "grid": tints[diseases[0]].shape,
        "window": [round(share, 4) for share in overlay.map_window(result, model)],
        "crop": result.record.crop,
    }


class _Encoder:
    """Gives each picture the best grade that fits its even share of the room that is left."""

    def __init__(self, count: int) -> None:
        self._count, self._room = count, _BYTES_A_PICTURE * max(count, _ROOM_FOR_PICTURES)
        self._grade = 0

    def encode(self, picture: Image.Image) -> bytes:
        share = self._room / self._count
        for grade in range(self._grade, len(_GRADES)):
            quality, shrinking = _GRADES[grade]
            buffer = io.BytesIO()
            picture.reduce(shrinking).save(buffer, "JPEG", quality=quality)
            if buffer.tell() <= share:
                break
        # Neighbouring slices compress alike, so the first try nearly always fits.
        self._grade = max(grade - (buffer.tell() < 0.8 * share), 0)
        self._room, self._count = self._room - buffer.tell(), self._count - 1
        return buffer.getvalue()


def _picture(result: SliceResult, encoder: _Encoder) -> dict[str, Any]:
    if not (found := overlay.read_again(result)):
        return {}
    picture = Image.fromarray(found.grey)
    size = picture.size
    picture.thumbnail(_LARGEST_PICTURE, Image.Resampling.BILINEAR, reducing_gap=1)
    jpeg = b64encode(encoder.encode(picture)).decode()
    return {"jpeg": jpeg, "size": size, "sided": overlay.is_sided(found, result)}


@cache
def _template() -> jinja2.Template:
    page, style, script = (
        files("covidnets.reports").joinpath(f"report.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(printable=printable, percent="{:.1%}".format)
    constants = {
        "notice": NOTICE,
        "overlay": overlay,
        "healthy": HEALTHY,
        "style": Markup(style),
        "script": Markup(script),
        "script_digest": b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return environment.from_string(page, constants)
