"""`covidnets predict` and the Python client, against the real Triton."""

import csv
import io
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.models import CLASSES, picture
from tests.servers import COVIDNETS, free_ports, run

ODD_NAMES = ["=1+1.png", "@x,y.png", "a\x1b[2J\n.png", "<script>x.png", "caf\udce9.png", "às ‡.png"]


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
        {"path", "label", "probabilities", "opacity_percent"},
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
