"""The listener's delay against `predict`, and what a report costs."""

import io
import time
from statistics import median

import pydicom
import pytest

from benchmarks.load import dicom_slices
from benchmarks.stopwatch import replayed, report
from covidnets import Client
from covidnets.reports.dicom_output import as_dicom
from covidnets.reports.report import as_html
from tests import samples
from tests.listener.nodes import Listener, Orthanc
from tests.servers import run, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
SLICES = 300
# Shorter than the default, so that classifying cannot hide behind it.
QUIET_SECONDS = 1


def write_exam(folder, patient):
    folder.mkdir()
    datasets = [pydicom.dcmread(io.BytesIO(file)) for file in dicom_slices()]
    for index in range(SLICES):
        dataset = datasets[index * len(datasets) // SLICES]
        dataset.PatientID, dataset.InstanceNumber = patient, index + 1
        dataset.StudyInstanceUID = samples.make_uid(patient)
        dataset.SeriesInstanceUID = samples.make_uid(patient, "series")
        dataset.SOPInstanceUID = samples.make_uid(patient, index)
        dataset.ImagePositionPatient[2] = index
        (folder / f"IM{index}").write_bytes(samples.dicom_bytes(dataset))
    return list(folder.iterdir())


@replayed
def test_last_image_to_result_stored(benchmark, server, tmp_path):
    listening, predicting = [], []
    with Orthanc(tmp_path / "pacs") as pacs:
        options = server.url, f"--send-to={pacs.address}"
        with Listener(tmp_path / "listener", *options, quiet=QUIET_SECONDS) as listener:
            for count, patient in enumerate("AB", 1):
                files = write_exam(tmp_path / patient, patient)
                started = time.perf_counter()
                assert run("predict", tmp_path / patient, "--url", server.url).returncode == 0
                predicting.append(time.perf_counter() - started)
                listener.send(files, "-xs")
                started = time.perf_counter()
                wait_until(lambda count=count: listener.log.count("delivered") == count)
                listening.append(time.perf_counter() - started)
                assert len(pacs.reports(patient)) == 1
    listen, predict = median(listening), median(predicting)
    figures = {
        f"listener: last of {SLICES} images to result stored, s": listen,
        "listener: `predict --url` on that series, s": predict,
        f"listener: that delay less the {QUIET_SECONDS} s quiet period, over `predict`": (
            (listen - QUIET_SECONDS) / predict
        ),
    }
    report(benchmark, listening, "figures", figures=figures)


@replayed
def test_report(benchmark, server, tmp_path):
    with Client(server.url) as client:
        prediction = client.predict(write_exam(tmp_path / "scan", "A"))

    def cpu_seconds(write):
        started = time.process_time()
        write(*prediction.studies, prediction.model)
        return time.process_time() - started

    page, dicom = (min(cpu_seconds(write) for _ in range(2)) for write in (as_html, as_dicom))
    figures = {
        f"HTML report of {SLICES} slices, MB": len(as_html(*prediction.studies, prediction.model))
        / 1e6,
        "HTML report, CPU ms a slice": 1000 * page / SLICES,
        "DICOM report and overlays, CPU ms a study": 1000 * dicom,
    }
    report(benchmark, [page], "figures", figures=figures)
