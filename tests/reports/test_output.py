"""The results folder and its index page."""

import html
import json
import os
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace

import msgspec
import pytest

from covidnets import Client, CovidNetsError, ResultsFolder, write_output
from covidnets.errors import UsageError
from tests.exams import csv_rows, write_exam

PATIENTS = ["P10", '<img src=x onerror="alert(1)">', "P9"]


@pytest.fixture(scope="module")
def prediction(server, tmp_path_factory):
    root = tmp_path_factory.mktemp("exams")
    for index, (patient, count) in enumerate(zip(PATIENTS, (2, 11, 3), strict=True)):
        write_exam(root / str(index), patient, range(0, 10 * count, 10), seed=index)
    write_exam(root / "empty", "Q", [0])[0].write_bytes(b"")
    with Client(server.url) as client:
        return client.predict(root)


def test_results_are_never_overwritten(prediction, tmp_path):
    write_output(prediction, tmp_path)
    before = (tmp_path / "results.json").read_text()
    labels = [study["label"] for study in json.loads(before)["studies"]]
    assert labels == [each.label for each in prediction.studies]
    with pytest.raises(UsageError, match="already holds results"):
        write_output(prediction, tmp_path)
    assert (tmp_path / "results.json").read_text() == before


@pytest.mark.parametrize("failing", [2, 4, 8], ids=["a report", "exams.csv", "results.json"])
def test_a_failed_write_leaves_no_part_and_can_be_repeated(
    prediction, tmp_path, monkeypatch, failing
):
    calls = iter(range(1, 99))

    def fsync(_):
        if next(calls) >= failing:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(CovidNetsError, match="No space left"):
            write_output(prediction, tmp_path)
    assert not [*tmp_path.glob("results.json"), *tmp_path.glob(".*")]
    write_output(prediction, tmp_path)
    studies = json.loads((tmp_path / "results.json").read_text())["studies"]
    assert [study["report"] for study in studies] == [f"study-{n}.html" for n in (1, 2, 3)]


def test_an_exam_is_replaced_and_takes_its_old_report_with_it(prediction, tmp_path):
    first, second, *_ = prediction.exams
    with ResultsFolder(tmp_path) as folder:
        folder.add(first)
        assert len(csv_rows(tmp_path / "exams.csv")) == 1
        folder.add(second)
        folder.add(replace(first, label="corrected"))
        assert folder.reports_of(first.id) == {first.chosen.id: tmp_path / "study-3.html"}
    rows = [(row["label"], row["report"]) for row in csv_rows(tmp_path / "exams.csv")]
    assert rows == [(second.label, "study-2.html"), ("corrected", "study-3.html")]
    assert not (tmp_path / "study-1.html").exists()


def test_a_folder_has_one_writer_one_model_and_a_format(prediction, tmp_path):
    first, second, *_ = prediction.exams
    other = replace(second, model=msgspec.structs.replace(second.model, id="other"))
    with ResultsFolder(tmp_path) as folder:
        folder.add(first)
        with pytest.raises(UsageError, match="another run"):
            ResultsFolder(tmp_path)
        with pytest.raises(UsageError, match="holds results of model"):
            folder.add(other)
    with ResultsFolder(tmp_path, one_model=False) as folder:
        folder.add(other)
    assert [row["model"] for row in csv_rows(tmp_path / "exams.csv")] == [first.model.id, "other"]
    with closing(sqlite3.connect(tmp_path / "results.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(UsageError, match="later release"):
        ResultsFolder(tmp_path)


def test_a_browser_sorts_the_index_and_shows_names_as_text(prediction, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    write_output(prediction, tmp_path)
    clicks = """<script>
        const orders = ["Patient", "Slices", "Slices"].map(name => {
            [...document.querySelectorAll("th button")].find(b => b.textContent == name).click();
            return [...document.querySelector("tbody").rows].map(row => row.cells[0].textContent);
        });
        document.title = JSON.stringify(orders);
    </script>"""
    page = tmp_path / "index.html"
    page.write_text(page.read_text() + clicks)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = [browser, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/browser"]
    shown = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, text=True)
    ten, odd, nine = PATIENTS
    assert json.loads(html.unescape(re.search("<title>(.*)</title>", shown.stdout)[1])) == [
        [odd, nine, ten, ""],
        [odd, nine, ten, ""],
        [ten, nine, odd, ""],
    ]
    assert "<img" not in shown.stdout
    assert all((tmp_path / link).is_file() for link in re.findall('href="(.*?)"', shown.stdout))
