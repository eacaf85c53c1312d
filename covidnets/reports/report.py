"""One study as a self-contained HTML page."""

import base64
import io
from importlib.resources import files

import jinja2
import numpy as np
from PIL import Image

from covidnets.client.results import StudyResult
from covidnets.protocol import ModelInfo
from covidnets.reports.formats import NOTICE
from covidnets.reports.overlay import overlay
from covidnets.text import printable

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#d55e00", "#009e73", "#0072b2", "#cc79a7", "#e69f00", "#56b4e9")
_LARGEST_PICTURE = (768, 768)


def as_html(study: StudyResult, model: ModelInfo) -> str:
    used = [result for result in study.slices if result.status == "ok"]
    positions = np.array([result.record.position for result in used], float)
    measured = not np.isnan(positions).any()
    along = positions - positions.min() if measured else np.arange(len(used))
    across = along / along.max() if along.max() else np.full(len(used), 0.5)
    place = dict(zip(used, across.round(4).tolist(), strict=True))

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(printable=printable, percent="{:.1%}".format)
    template = environment.from_string(
        files("covidnets.reports").joinpath("report.html").read_text("utf-8")
    )
    return template.render(
        study=study,
        model=model,
        notice=NOTICE,
        colours={name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(model.classes)},
        place=place,
        length_mm=along.max() if measured else None,
        key_slices=[
            (result, *map(_data_url, overlay(result, study.leading_class, model)))
            for result in study.key_slices
        ],
    )


def _data_url(picture: Image.Image) -> str:
    picture.thumbnail(_LARGEST_PICTURE)
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=3)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
