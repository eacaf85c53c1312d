"""A key slice as a picture that explains itself, since a PACS shows it without the report."""

import textwrap

from PIL import Image, ImageDraw, ImageFont, ImageOps

from covidnets.client.results import SliceResult, StudyResult
from covidnets.protocol import ModelInfo
from covidnets.reports import overlay
from covidnets.scans.reading import Slice

_SIDE, _MARGIN, _LINE, _LETTERS_A_LINE = 640, 10, 21, 78
_WHITE, _GREY, _YELLOW = "#ffffff", "#c0c6cc", "#ffd84d"


def draw_capture(
    found: Slice, result: SliceResult, study: StudyResult, model: ModelInfo, corrected: bool
) -> Image.Image:
    label = overlay.suspected_class(result, study)
    tint = overlay.evidence(result, label, model)
    picture = overlay.tinted(Image.fromarray(found.grey), tint, result, model)
    picture = ImageOps.pad(picture, (_SIDE, _SIDE))

    series = "" if (number := study.header.series_number) is None else f"Series {number}: "
    above = [(_shares(study.probabilities), _WHITE), (series + overlay.coverage(study), _WHITE)]
    if study.uncertain_because:
        above.append((f"No label, because {' and '.join(study.uncertain_because)}.", _YELLOW))
    if study.opacity_percent is not None:
        opacity = f"Opacity {study.opacity_percent:.1f}% of the lung. {overlay.OPACITY_CAVEAT}"
        above.append((opacity, _WHITE))
    below = [
        (f"{overlay.image_name(result) or 'Slice'}: {_shares(result.probabilities or {})}", _WHITE),
        (f"      Orange: evidence for {label}. It does not outline lesions.", _GREY),
        (f"FOR RESEARCH ONLY. Not a medical device. Model {model.id}", _YELLOW),
    ]
    heading = f"covidnets {'corrected ' * corrected}verdict: {study.label}"
    parts = [_text([(heading, _WHITE)], 26), _text(above), picture, legend := _text(below)]
    swatch = _MARGIN, _LINE + 7, _MARGIN + 13, _LINE + 20
    ImageDraw.Draw(legend).rectangle(swatch, overlay.TINT)
    if overlay.is_sided(found, result):
        for letter, x, anchor in (("R", _MARGIN, "lm"), ("L", _SIDE - _MARGIN, "rm")):
            ImageDraw.Draw(picture).text(
                (x, _SIDE / 2),
                letter,
                _WHITE,
                anchor=anchor,
                font_size=26,
                stroke_width=2,
                stroke_fill="black",
            )

    capture, top = Image.new("RGB", (_SIDE, sum(part.height for part in parts))), 0
    for part in parts:
        capture.paste(part, (0, top))
        top += part.height
    return capture


def _shares(probabilities: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in probabilities.items())


def _text(paragraphs: list[tuple[str, str]], size: int = 16) -> Image.Image:
    lines = [
        (line, colour)
        for text, colour in paragraphs
        for line in textwrap.wrap(text, _LETTERS_A_LINE)
    ]
    band = Image.new("RGB", (_SIDE, len(lines) * _LINE + size - 8))
    font = ImageFont.load_default(size)
    for row, (line, colour) in enumerate(lines):
        ImageDraw.Draw(band).text((_MARGIN, 4 + row * _LINE), line, colour, font)
    return band
