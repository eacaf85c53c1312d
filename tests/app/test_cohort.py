"""`covidnets predict --output` on many exams, against the real Triton."""

import json
import resource
import shutil
import signal
import subprocess

import pytest

from covidnets.app.cohort import Tally
from covidnets.client import judge
from covidnets.commands.main import main
from covidnets.errors import ServerUnreachableError
from tests import samples
from tests.exams import csv_rows, write_exam
from tests.models import CLASSES, export, picture, write_checkpoints
from tests.servers import COVIDNETS, PATIENCE, Server, wait_until


@pytest.fixture
def predict(server, tmp_path):
    """Runs the command on `in` and `out`. Gives its exit code, and how many slices it had read."""

    def classified():
        counts = (line for line in server.metrics().splitlines() if "slices_total{" in line)
        return sum(float(line.split()[-1]) for line in counts)

    def run(*options):
        before = classified()
        return main([*run.arguments, *options]), classified() - before

    run.arguments = ["predict", f"{tmp_path}/in", f"--output={tmp_path}/out", f"--url={server.url}"]
    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_whole(folder, patients):
    """Every summary tells the same story, and no other report lies about."""
    rows, document = (
        csv_rows(folder / "exams.csv"),
        json.loads((folder / "results.json").read_text()),
    )
    assert sorted(row["patient_id"] for row in rows) == sorted(patients)
    assert [exam["id"] for exam in document["exams"]] == [row["id"] for row in rows]
    reports = {study["report"] for study in document["studies"]}
    assert {path.name for path in folder.glob("study-*.html")} == reports
    assert all(f'href="{row["report"]}"' in (folder / "index.html").read_text() for row in rows)
    assert len(csv_rows(folder / "slices.csv")) == len(document["slices"]) == 4 * len(patients)
    assert not list(folder.glob(".*"))


def test_each_exam_gets_one_row(predict, tmp_path, capsys):
    own = {"patient": "=A", "AccessionNumber": "007"}
    write_exam(tmp_path / "in/A/part", series="part", **own)
    write_exam(tmp_path / "in/A/whole", positions=range(0, 320, 20), series="whole", **own)
    write_exam(tmp_path / "in/B", "B", Modality="MR", SOPClassUID="1.2.840.10008.5.1.4.1.1.4")
    samples.write_nifti(tmp_path / "in/volume.nii", count=3)
    (tmp_path / "in/loose.png").write_bytes(picture(0))
    assert predict("--format=json") == (0, 24)
    first, second, volume = csv_rows(tmp_path / "out/exams.csv")
    assert list(first)[:11] == [
        *("patient_id", "accession_number", "study_uid", "study_date", "path", "label", "reason"),
        *(*CLASSES, "opacity_percent"),
    ]
    assert list(first.values())[:5] == [
        *("'=A", "007", samples.make_uid("study", "=A"), "20200401", str(tmp_path / "in/A"))
    ]
    assert (first["series"], first["slices"], first["report"]) == (
        *(samples.make_uid("whole"), "16", "study-2.html"),
    )
    assert float(first["length_mm"]) == pytest.approx(320, abs=20)
    assert (second["label"], second["covid"], second["report"]) == ("no-result", "", "")
    assert "CT" in second["reason"]
    assert (volume["path"], volume["classified_slices"]) == (str(tmp_path / "in/volume.nii"), "3")
    assert capsys.readouterr().out == (tmp_path / "out/results.json").read_text()


def test_another_run_does_only_what_is_new_or_changed(predict, tmp_path):
    for patient in "ABC":
        write_exam(tmp_path / "in" / patient, patient)
    assert predict() == (0, 12)
    before = contents(tmp_path / "out")
    assert predict() == (0, 0)
    assert contents(tmp_path / "out") | {"results.sqlite": b""} == before | {"results.sqlite": b""}

    write_exam(tmp_path / "in/D", "D")
    write_exam(tmp_path / "in/B", "B", seed=1)
    shutil.rmtree(tmp_path / "in/A")
    assert predict() == (0, 8)
    assert_whole(tmp_path / "out", "ABCD")
    (tmp_path / "out/study-3.html").unlink()
    assert predict() == (0, 4)
    assert_whole(tmp_path / "out", "ABCD")


def test_a_refilled_folder_adds_an_exam_and_a_repaired_one_replaces_its_row(predict, tmp_path):
    for path in write_exam(tmp_path / "in", "A"):
        path.write_bytes(b"")
    assert predict() == (1, 0)
    assert [row["label"] for row in csv_rows(tmp_path / "out/exams.csv")] == ["no-result"]
    for patient in "AB":
        write_exam(tmp_path / "in", patient)
        assert predict() == (0, 4)
    assert_whole(tmp_path / "out", "AB")


def test_results_among_the_inputs_are_not_read(predict, tmp_path):
    write_exam(tmp_path / "in")
    options = "--dicom", f"--output={tmp_path}/in/results"
    assert [predict(*options[1:]), predict(*options), predict(*options)] == [(0, 4), (0, 4), (0, 0)]
    assert_whole(tmp_path / "in/results", "A")
    assert len(list(tmp_path.glob("in/results/study-*/report.dcm"))) == 1


def start(arguments, file_bytes=resource.RLIM_INFINITY):
    def prepare():
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COVIDNETS, *arguments], preexec_fn=prepare, **pipes)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL, "full disk"])
def test_a_run_that_was_stopped_goes_on(predict, tmp_path, stop):
    patients = [f"P{number}" for number in range(20)]
    for patient in patients:
        write_exam(tmp_path / "in" / patient, patient)
    arguments = [*predict.arguments, "--concurrency=2"]
    with start(arguments, *[300_000] * (stop == "full disk")) as process:
        if stop != "full disk":
            wait_until((tmp_path / "out/results.json").exists)
            process.send_signal(stop)
        said = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode != 0, "Traceback" in said) == (True, False)
    finished = csv_rows(tmp_path / "out/exams.csv")
    assert 0 < len(finished) < len(patients)
    assert json.loads((tmp_path / "out/results.json").read_text())["exams"]
    code, classified = predict()
    # Up to two requests of the run that was stopped may still have been on their way.
    assert (code, classified <= 4 * (len(patients) - len(finished)) + 2) == (0, True)
    assert csv_rows(tmp_path / "out/exams.csv")[: len(finished)] == finished
    assert_whole(tmp_path / "out", patients)


def test_a_lost_server_costs_no_earlier_result(predict, tmp_path, monkeypatch):
    for patient in "AB":
        write_exam(tmp_path / "in" / patient, patient)
    predict()
    write_exam(tmp_path / "in/C", "C")

    def lost(*_):
        raise ServerUnreachableError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(judge, "ask_study", lost)
        assert predict("--dicom")[0] == 3
    assert [row["patient_id"] for row in csv_rows(tmp_path / "out/exams.csv")] == ["A", "B"]
    assert predict()[0] == 0
    assert_whole(tmp_path / "out", "ABC")


def test_an_update_between_exams_mixes_no_models(repository, tmp_path, monkeypatch, capsys):
    for patient in "ABC":
        write_exam(tmp_path / "in" / patient, patient)
    newer = export(repository, write_checkpoints(tmp_path, ["covid_densenet"], seed=1)).model
    command = ["predict", f"{tmp_path}/in", "--format=json", "--concurrency=1"]
    with Server(repository) as server:

        def switch_after_an_exam(version):
            def finish(*arguments):
                monkeypatch.undo()
                Tally.finish(*arguments)
                seen = server.log.count(f"serving version {version}")
                main(["rollback", str(version), f"--repository={repository}"])
                wait_until(lambda: server.log.count(f"serving version {version}") > seen)

            monkeypatch.setattr(Tally, "finish", finish)

        switch_after_an_exam(1)
        assert main([*command, f"--url={server.url}", f"--output={tmp_path}/out"]) == 2
        rows = csv_rows(tmp_path / "out/exams.csv")
        assert [(row["patient_id"], row["model"]) for row in rows] == [("A", newer.id)]
        switch_after_an_exam(2)
        assert main([*command, f"--url={server.url}"]) == 0
    printed = capsys.readouterr().out
    exams = json.loads(printed[printed.index("{") :])["exams"]
    assert [exam["model"] for exam in exams] == [newer.id] * 3


def test_a_folder_never_takes_a_second_model(predict, tmp_path, capsys):
    write_exam(tmp_path / "in/A", "A")
    predict()
    before = contents(tmp_path / "out")
    export(tmp_path / "other", write_checkpoints(tmp_path, ["covid_densenet"], seed=1))
    write_exam(tmp_path / "in/B", "B")
    assert main([*predict.arguments[:-1], f"--repository={tmp_path}/other"]) == 2
    assert "holds results of model" in capsys.readouterr().err
    assert contents(tmp_path / "out") | {"results.sqlite": b""} == before | {"results.sqlite": b""}


@pytest.mark.parametrize("name", ["results.json", "study-1.html", "index.html"])
def test_results_that_cannot_be_resumed_are_left_alone(predict, tmp_path, name):
    write_exam(tmp_path / "in")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("from 0.2.0")
    assert predict() == (2, 0)
    assert contents(tmp_path / "out") == {name: b"from 0.2.0"}


def test_a_log_shows_progress_and_no_patient(predict, tmp_path, capsys):
    for patient in ("Ann-Example", "Bob-Example"):
        write_exam(tmp_path / "in" / patient, patient)
    predict()
    printed, said = capsys.readouterr()
    assert "4 of 8 slices done; exams finished: 1" in said
    assert "Example" not in said
    assert "patient Ann-Example; 4 of 4 slices used, 40 mm" in printed
