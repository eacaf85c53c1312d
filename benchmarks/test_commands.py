"""Whole commands, from start to exit."""

import io
import os
import subprocess
import time
from statistics import median

import pydicom
import pytest

from benchmarks.load import dicom_slices, pictures
from benchmarks.stopwatch import replayed, report
from tests import models
from tests.exams import write_exam
from tests.servers import COVIDNETS, Server


def timed(*arguments):
    """Seconds, and the peak memory in MB of the command's own process."""
    started = time.perf_counter()
    process = subprocess.Popen([*COVIDNETS, *map(str, arguments)], stdout=subprocess.DEVNULL)
    peak = 0
    # The kernel's own high-water mark would start at this process's size.
    while process.poll() is None:
        with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
            peak = max(
                [peak, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))]
            )
        time.sleep(0.005 if time.perf_counter() - started < 5 else 0.2)
    assert process.returncode == os.EX_OK
    return time.perf_counter() - started, peak / 1024


@replayed
@pytest.mark.parametrize("name", ["--help", "predict one.png --url", "predict one.png", "export"])
def test_command(benchmark, server, repository, tmp_path, name):
    (tmp_path / "one.png").write_bytes(pictures()[0])
    arguments = {
        "--help": ["--help"],
        "predict one.png --url": ["predict", tmp_path / "one.png", "--url", server.url],
        "predict one.png": ["predict", tmp_path / "one.png", "--repository", repository],
        "export": ["export", "--engine=fused-cpu", "--repository", tmp_path / "fresh"],
    }[name]
    seconds = [timed(*arguments)[0] for _ in range(3 if name == "export" else 7)]
    report(benchmark, seconds, "figures", figures={f"`covidnets {name}`, s": median(seconds)})


@replayed
def test_a_study_ten_times_the_size(benchmark, server, tmp_path):
    datasets = [pydicom.dcmread(io.BytesIO(file)) for file in dicom_slices()]
    figures, seconds = {}, []
    for count in (300, 3000):
        (folder := tmp_path / str(count)).mkdir()
        for index in range(count):
            dataset = datasets[index * len(datasets) // count]
            # At one position they would be copies, which a study leaves out.
            dataset.ImagePositionPatient[2] = round(300 * index / count, 1)
            dataset.save_as(folder / f"IM{index}")
        took, peak = timed(
            "predict", folder, "--url", server.url, "--output", tmp_path / f"results-{count}"
        )
        figures |= {
            f"{count:,}-slice study with its report, s": took,
            f"{count:,}-slice study, client MB": peak,
        }
        seconds.append(took / count)
    report(benchmark, seconds, "figures", figures=figures)


@replayed
def test_a_cohort_ten_times_the_size(benchmark, tmp_path):
    """Exams of three small slices on one small network, so that only the client's part shows."""
    models.export(tmp_path / "repository", models.write_checkpoints(tmp_path, ["covid_densenet"]))
    folders = [tmp_path / "scans" / str(patient) for patient in range(1000)]
    for folder in folders:
        write_exam(folder, folder.name, (0, 10, 20))
    figures, seconds = {}, []
    with Server(tmp_path / "repository") as server:
        for count in (100, 1000):
            command = ["predict", *folders[:count], "--url", server.url, "--format=json"]
            command += ["--output", tmp_path / f"results-{count}"]
            took, peak = timed(*command)
            figures |= {
                f"{count:,} exams with their reports, s": took,
                f"{count:,} exams, client MB": peak,
                f"{count:,} exams, all finished before, s": timed(*command)[0],
            }
            seconds.append(took / count)
    report(benchmark, seconds, "figures", figures=figures)
