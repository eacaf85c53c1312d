"""The results folder: reports, overlays and DICOM objects."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pydicom
import pytest

from covidnets import Client, SliceResult, write_output
from covidnets.errors import UsageError
from covidnets.protocol import ModelInfo, SliceRecord
from covidnets.reports.overlay import heat
from tests import samples as scans

FOLDER = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def written(server, tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    scans.write_series(root / FOLDER, seed=1, step=12, series="series")
    (root / "enhanced.dcm").write_bytes(
        scans.dicom_bytes(scans.enhanced_dataset(scans.chests(3), step=12))
    )
    with Client(server.url) as client:
        prediction = client.predict([root / FOLDER, root / "enhanced.dcm"])
    write_output(prediction, root / "results", dicom=True)
    return prediction, root / "results"


def validator_errors(folder):
    if not shutil.which("dciodvfy"):
        pytest.skip("needs dicom3tools")
    files = sorted(folder.glob("study-*/*.dcm"))
    said = [
        subprocess.run(["dciodvfy", file], capture_output=True, text=True).stderr for file in files
    ]
    assert all(re.search("^(ComprehensiveSR|SCImage)$", text, re.MULTILINE) for text in said)
    return len(files), re.findall("^(?:Error|Abort).*", "".join(said), re.MULTILINE)


def test_results_are_never_overwritten(written):
    prediction, folder = written
    before = (folder / "results.json").read_text()
    assert [study["label"] for study in json.loads(before)["studies"]] == [
        each.label for each in prediction.studies
    ]
    with pytest.raises(UsageError, match="already holds results"):
        write_output(prediction, folder)
    assert (folder / "results.json").read_text() == before


def test_the_report_is_self_contained_and_says_what_it_must(written):
    prediction, folder = written
    page = (folder / "study-1.html").read_text()
    for words in (
        f"Verdict: {prediction.studies[0].label}",
        prediction.model.id,
        "research use only",
        "not calibrated",
    ):
        assert words in page
    assert {link[:10] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:image"}
    assert not re.search("|".join(scans.PATIENT_NAME.split("^")), re.sub('base64,[^"]*', "", page))


def test_a_browser_shows_the_report_with_names_as_text(written, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = [browser, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
    ]
    page = subprocess.run(
        [*command, (written[1] / "study-1.html").as_uri()], capture_output=True, text=True
    ).stdout
    assert html.escape(FOLDER, quote=False) in page
    assert (page.count("<img"), page.count("<polyline")) == (8, 3)


def test_dicom_objects_reference_their_source(written):
    prediction, folder = written
    study = prediction.studies[0]
    source = pydicom.dcmread(study.key_slices[0].path)
    report, capture = (
        pydicom.dcmread(folder / "study-1" / name) for name in ("report.dcm", "overlay-1.dcm")
    )
    for dataset in (report, capture):
        assert (dataset.StudyInstanceUID, dataset.PatientName) == (
            source.StudyInstanceUID,
            source.PatientName,
        )
    evidence = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0]
    assert (
        evidence.SeriesInstanceUID
        == capture.ReferencedSeriesSequence[0].SeriesInstanceUID
        == study.id
    )
    assert capture.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
    numbers = [float(each.value) for each in report.iterall() if each.keyword == "NumericValue"]
    assert numbers == pytest.approx(list(study.probabilities.values()))
    frame = (
        pydicom.dcmread(folder / "study-2/overlay-1.dcm")
        .SourceImageSequence[0]
        .ReferencedFrameNumber
    )
    assert frame == prediction.studies[1].key_slices[0].source.frame


def test_dicom_objects_pass_an_independent_validator(written):
    assert validator_errors(written[1]) == (9, [])


def test_so_do_those_of_real_anonymised_scans(server, real_data, tmp_path, caplog):
    with Client(server.url) as client:
        write_output(client.predict(real_data / "dicom"), tmp_path, dicom=True)
    assert validator_errors(tmp_path) == (23, [])
    assert not caplog.records, "their identifiers are invalid, and pydicom would quote them"


def test_a_map_lands_where_the_networks_saw_it():
    maps = np.zeros((3, 8, 12), np.float32)
    maps[0, 2, 9] = 5
    # The crop was doubled in size, and lies 32 pixels from the canvas's left edge.
    record = SliceRecord("ok", "m", crop=(100, 200, 128, 160), box=(0, 32, 256, 320))
    model = ModelInfo("m", 1, "fused-cpu", ("covid", "healthy", "other"), (256, 384), (), None)
    found = heat(SliceResult(None, record, maps), "covid", model, (512, 512))
    peak = np.unravel_index(found.argmax(), found.shape)
    assert peak == pytest.approx((100 + 80 / 2, 200 + (304 - 32) / 2), abs=1.5)
    assert found.max() == 1
    assert not found[:100].any()
