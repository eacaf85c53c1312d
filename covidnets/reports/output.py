"""The results folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from covidnets.client.results import Prediction
from covidnets.errors import CovidNetsError, RefusedError, UsageError
from covidnets.extras import require
from covidnets.reports.formats import as_csv, as_json, studies_as_csv

_OURS = ("results.json", "slices.csv", "studies.csv", "study-[0-9]*")


def check_output(folder: Path, dicom: bool = False) -> None:
    """Refuse what would fail at the end, before the work is done."""
    if dicom:
        require("dicom-output")
    if any(path for pattern in _OURS for path in folder.glob(pattern)):
        raise UsageError(f"{folder} already holds results: move them, or choose another folder")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UsageError(f"cannot write results in {existing}")


def write_output(
    prediction: Prediction, folder: str | os.PathLike[str], dicom: bool = False
) -> None:
    """Write JSON, CSV and a report per study; with `dicom`, also DICOM objects per series."""
    folder = Path(folder)
    check_output(folder, dicom)
    problems: list[str] = []
    try:
        for name, content in _files(prediction, dicom, problems):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as file:
                file.write(content)
    except OSError as error:
        raise CovidNetsError(f"cannot write the results: {error}") from error
    if problems:
        raise CovidNetsError(f"some reports could not be written: {'; '.join(problems)}")


def _files(prediction: Prediction, dicom: bool, problems: list[str]) -> Iterator[tuple[str, bytes]]:
    from covidnets.reports.report import as_html

    yield "results.json", as_json(prediction).encode()
    yield "slices.csv", as_csv(prediction).encode()
    yield "studies.csv", studies_as_csv(prediction).encode()
    # Numbered in the order of results.json, since an id may be any text.
    for number, study in enumerate(prediction.studies, 1):
        assert prediction.model is not None
        try:
            yield f"study-{number}.html", as_html(study, prediction.model).encode()
            if dicom and study.key_slices[0].record.series:
                from covidnets.reports.dicom_output import as_dicom

                for name, content in as_dicom(study, prediction.model):
                    yield f"study-{number}/{name}", content
        except RefusedError as refusal:
            problems.append(f"study {number}: {refusal}")
