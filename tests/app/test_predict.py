"""`covidnets predict` and the Python client, against the real Triton."""

import csv
import io
import json
import os
import pty
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from covidnets import Client
from tests import samples as scans
from tests.models import CLASSES, picture
from tests.servers import COVIDNETS, free_ports, run

ODD_NAMES = ["=1+1.png", "@x,y.png", "a\x1b[2J\n.png", "<script>x.png", "caf\udce9.png", "às ‡.png"]


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def mixed(tmp_path):
    (tmp_path / "good.png").write_bytes(picture(0))
    (tmp_path / "cut.png").write_bytes(picture(0)[:2000])
    (tmp_path / "notes.txt").write_text("notes")
    return tmp_path


def test_json_has_one_entry_of_the_right_kind_per_file(server, mixed):
    result = run("predict", mixed, "--url", server.url, "--format=json")
    document = json.loads(result.stdout)
    cut, good, notes = document["slices"]
    assert [set(each) for each in (cut, good, notes)] == [
        {"path", "error"},
        {"path", "label", "probabilities"},
        {"path", "skipped"},
    ]
    assert (cut["path"], tuple(good["probabilities"])) == (str(mixed / "cut.png"), CLASSES)
    assert (document["format_version"], document["studies"], document["model"]["engine"]) == (
        1,
        [],
        "fused-cpu",
    )
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["good.png", "notes.txt"], 0),
        (["notes.txt"], 1),
        (["good.png", "missing.png"], 1),
        (["missing.png"], 2),
        (["good.png", "--dicom"], 2),
        (["good.png", "--output=good.png/results"], 2),
        (["good.png", "--url=http://127.0.0.1:8000"], 2),
    ],
)
def test_exit_codes(server, mixed, arguments, code):
    result = run("predict", *arguments, "--url", server.url, cwd=mixed)
    assert (result.returncode, "Traceback" in result.stderr) == (code, False)


def test_no_server_is_exit_3(mixed):
    result = run(
        "predict", mixed / "good.png", f"--url=127.0.0.1:{free_ports(1)[0]}", "--timeout=1"
    )
    assert (result.returncode, result.stdout, "cannot reach" in result.stderr) == (3, "", True)


def test_file_names_stay_text(server, tmp_path):
    for name in ODD_NAMES:
        (tmp_path / name).write_bytes(picture(0))
    printed = {
        format: run(
            "predict", *ODD_NAMES, "--url", server.url, "--format", format, cwd=tmp_path
        ).stdout
        for format in ("table", "csv", "json")
    }
    assert "\x1b" not in "".join(printed.values())
    assert len(printed["table"].splitlines()) == 1 + len(ODD_NAMES)
    paths = [row["path"] for row in csv.DictReader(io.StringIO(printed["csv"]))]
    assert paths == [
        "'=1+1.png",
        "'@x,y.png",
        r"a\x1b[2J\n.png",
        "<script>x.png",
        r"caf\udce9.png",
        "às ‡.png",
    ]
    assert [each["path"] for each in json.loads(printed["json"])["slices"]] == ODD_NAMES


def test_a_terminal_gets_a_progress_bar_and_stdout_only_results(server, tmp_path):
    for index in range(3):
        (tmp_path / f"{index}.png").write_bytes(picture(0))
    ours, theirs = pty.openpty()
    command = [*COVIDNETS, "predict", tmp_path, "--url", server.url, "--format=json"]
    environment = os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    printed = subprocess.check_output(command, stderr=theirs, env=environment)
    assert len(json.loads(printed)["slices"]) == 3
    assert b"0/3" in os.read(ours, 4096)


def test_the_client_imports_nothing_of_the_extras(server, mixed):
    heavy = {"torch", "cv2", "onnx", "psutil", "safetensors", "pydicom"}
    code = "import sys; from covidnets.commands.main import main; main()"
    code += f"; sys.exit(len({heavy} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code, "predict", mixed, "--url", server.url], check=True)


def test_bytes_and_paths_give_the_same_answer(client, mixed):
    from_path, from_bytes = client.predict([mixed / "good.png", picture(0)]).slices
    assert from_path.probabilities == from_bytes.probabilities
    assert from_bytes.activation_maps.shape == (3, 2, 3)


def test_slices_are_grouped_by_series_and_ordered_by_position(client, tmp_path):
    blank = np.full((512, 512), -1000, np.int16)
    files = {"a": ("one", 20), "b": ("two", 0), "c": ("one", -5), "d": ("one", 7), "e": ("one", 3)}
    for name, (series, position) in files.items():
        dataset = scans.ct_dataset(
            blank if name == "e" else scans.chest(), position, series, SOPInstanceUID="1.2.3"
        )
        (tmp_path / name).write_bytes(scans.dicom_bytes(dataset))
    prediction = client.predict(tmp_path)
    assert [each.path[-1] for each in prediction.slices] == list("cedab")
    assert [len(study.slices) for study in prediction.studies] == [4, 1]


def test_folders_share_a_study_unless_they_repeat_positions_or_differ_in_study(client, tmp_path):
    for name, first, study in (("a", 0, "1.1"), ("b", 1, "1.1"), ("c", 0, "1.1"), ("d", 9, "1.2")):
        (tmp_path / name).mkdir()
        for position in (first, first + 2):
            dataset = scans.ct_dataset(scans.chest(), position, "everybody", StudyInstanceUID=study)
            (tmp_path / name / str(position)).write_bytes(scans.dicom_bytes(dataset))
    for names, sizes in (("ab", [4]), ("ac", [2, 2]), ("ad", [2, 2])):
        studies = client.predict([tmp_path / name for name in names]).studies
        assert list({study.id: len(study.slices) for study in studies}.values()) == sizes


@pytest.mark.parametrize("cut", [1, 5])
def test_a_study_owns_up_to_its_damaged_files(client, tmp_path, cut):
    for path in scans.write_series(tmp_path, count=8)[:cut]:
        path.write_bytes(path.read_bytes()[:9000])
    (study,) = client.predict(tmp_path).studies
    assert study.unreadable_files == cut
    assert ("too many of its files could not be read" in study.uncertain_because) == (cut == 5)


def test_a_study_gets_one_verdict_however_it_is_packed(client, tmp_path):
    paths = scans.write_series(tmp_path / "series", seed=1, step=6)
    with zipfile.ZipFile(tmp_path / "series.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.name)
    scans.write_nifti(tmp_path / "volume.nii.gz", seed=1, step=6, axes="RIA")
    (tmp_path / "enhanced").write_bytes(
        scans.dicom_bytes(scans.enhanced_dataset(scans.chests(6, 1), step=6))
    )
    first, *others = [
        study for path in sorted(tmp_path.iterdir()) for study in client.predict(path).studies
    ]
    assert [study.probabilities for study in others] == [
        pytest.approx(first.probabilities, abs=1e-4)
    ] * 3


def test_pictures_form_a_study_only_when_asked(client, mixed):
    assert not client.predict(mixed).studies
    (study,) = client.predict(mixed, study_per_folder=True).studies
    assert (study.id, study.calibrated) == (str(mixed), False)
