"""Choosing an exam's series, the iterator, and what Python callers may pass."""

import io
import zipfile
from functools import partial

import numpy as np
import pydicom
import pytest

from covidnets import CovidNetsError, ResultsFolder, SliceResult, StudyResult, Volume
from covidnets.client import calls, cohort
from covidnets.client.exams import conclude
from covidnets.client.transport import Transport
from covidnets.errors import BadInputError
from covidnets.protocol import SliceRecord
from covidnets.scans.header import Header
from covidnets.scans.sources import Source, find_sources
from tests import samples
from tests.exams import csv_rows, write_exam
from tests.models import picture


def study(name, label="covid", complete=True, length=300, thickness=2, count=9, unreadable=0):
    source = Source(name, ".", bytes, header=Header(thickness=thickness))
    slices = (SliceResult(source, SliceRecord("ok", "model")),) * count
    doubts = ("the evidence is weak",) * (label == "uncertain")
    shares = {label: 1.0}
    return StudyResult(
        name, ".", label, shares, doubts, True, unreadable, slices, slices, None, length, complete
    )


@pytest.mark.parametrize(
    ("best", "other"),
    [
        ({"thickness": 10, "count": 3}, {"complete": False, "length": 400}),
        ({"thickness": 10}, {"unreadable": 1}),
        ({"thickness": 5}, {"thickness": 0.5, "count": 90}),
        ({"count": 30}, {"thickness": 5}),
        ({"complete": False, "thickness": 10}, {"complete": False, "length": 90}),
        ({"label": "uncertain"}, {"thickness": 10}),
    ],
)
def test_the_best_series_is_chosen_in_any_order(best, other):
    studies = [study("best", **best), study("other", **other)]
    for order in (studies, studies[::-1]):
        exam = conclude("id", [], order, None)
        assert (exam.chosen.id, exam.label) == ("best", studies[0].label)


@pytest.mark.parametrize(
    ("first", "second", "label"),
    [
        ("healthy", {"label": "covid"}, "uncertain"),
        ("covid", {"label": "other"}, "uncertain"),
        ("covid", {"label": "healthy"}, "uncertain"),
        ("healthy", {"label": "uncertain"}, "healthy"),
        ("covid", {"label": "other", "complete": False}, "covid"),
        ("healthy", {"label": "covid", "complete": False, "length": 60}, "uncertain"),
        ("healthy", {"label": "covid", "complete": False, "length": 10}, "healthy"),
    ],
)
def test_series_that_contradict_each_other_make_the_exam_uncertain(first, second, label):
    exam = conclude("id", [], [study("a", first), study("b", thickness=10, **second)], None)
    assert (exam.label, exam.reported[0].label, exam.studies[0].label) == (label, label, first)
    assert ("contradict" in (exam.reason or "")) == (label == "uncertain")


@pytest.fixture
def nothing_held(monkeypatch):
    """As in a large cohort, where each exam's files are listed again."""
    monkeypatch.setattr(cohort, "_HELD", 0)


@pytest.mark.usefixtures("nothing_held")
def test_exams_are_the_same_however_their_files_lie(client, tmp_path):
    files = [
        path
        for seed, patient in enumerate("ABC")
        for path in write_exam(tmp_path / "tidy" / patient, patient, seed=seed)
    ]
    with zipfile.ZipFile(tmp_path / "mixed.zip", "w") as archive:
        for index, path in enumerate(files):
            name = f"{path.stem}-{index}"
            archive.write(path, name)
            for target in (tmp_path / "flat" / name, tmp_path / "spread" / path.stem / name):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(path.read_bytes())
    expected = [(exam.id, exam.probabilities, 4) for exam in client.predict(files).exams]
    assert len(expected) == 3
    for name in ("tidy", "flat", "spread", "mixed.zip"):
        exams = client.exams(tmp_path / name)
        assert [(exam.id, exam.probabilities, len(exam.slices)) for exam in exams] == expected


def test_the_iterator_can_be_stopped(client, server, tmp_path):
    def answered():
        return server.grpc.get_inference_statistics("covidnets").model_stats[0].inference_count

    for patient in range(75):
        write_exam(tmp_path / str(patient), str(patient))
    before, exams = answered(), client.exams(tmp_path)
    assert next(exams).patient_id == "0"
    exams.close()
    assert client.predict(picture(0)).count("ok") == 1
    assert answered() - before < 150


@pytest.mark.parametrize("held", [0, 1000])
def test_a_folder_refilled_after_the_listing_gives_no_verdict(client, tmp_path, monkeypatch, held):
    monkeypatch.setattr(cohort, "_HELD", held)
    write_exam(tmp_path, "A")
    batches = list(cohort.Cohort(find_sources([tmp_path]), per_folder=False))
    write_exam(tmp_path, "B", seed=1)
    ((_, prediction),) = client.stream(batches)
    assert (prediction.studies, prediction.count("error")) == ([], 4)
    assert all("changed" in result.reason for result in prediction.slices)


def test_a_server_that_is_older_than_the_client_is_named_as_the_cause(client, monkeypatch):
    monkeypatch.setattr(calls, "_SLICE_OUTPUTS", ("RECORD", "OF_A_LATER_RELEASE"))
    with pytest.raises(CovidNetsError, match="the server runs an older covidnets"):
        client.predict([picture(0)] * 3)


def test_a_file_that_the_server_fails_on_costs_only_itself(client, monkeypatch):
    infer, sizes = Transport.infer, []

    def failing(transport, request, prefer):
        files = request.inputs[0].contents.bytes_contents
        sizes.append(len(files))
        if b"fatal" in files:
            raise BadInputError("the server failed")
        return infer(transport, request, prefer)

    monkeypatch.setattr(Transport, "infer", failing)
    files = [b"fatal" if index == 30 else picture(0) for index in range(40)]
    sources = [Source(str(row), ".", partial(bytes, file)) for row, file in enumerate(files)]
    failed = [each.path for each in client.classify(sources).slices if each.status != "ok"]
    assert (failed, max(sizes)) == (["30"], 8)


def test_datasets_file_objects_and_arrays_give_what_files_give(client, tmp_path):
    paths = samples.write_series(tmp_path, count=4, step=12)
    (expected,) = client.predict(paths).exams
    spacing = 12, samples.SPACING, samples.SPACING
    for inputs in (
        [pydicom.dcmread(path) for path in paths],
        (io.BytesIO(path.read_bytes()) for path in paths),
        io.BytesIO(samples.zip_bytes({path.name: path.read_bytes() for path in paths})),
        Volume(np.stack(samples.chests(4)), spacing=spacing),
    ):
        (exam,) = client.predict(inputs).exams
        assert exam.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
        assert (len(exam.slices), exam.length_mm) == (4, expected.length_mm)


def test_arrays_of_different_calls_are_different_exams(client, tmp_path):
    with ResultsFolder(tmp_path) as folder:
        for seed in (0, 1):
            folder.add(*client.exams(Volume(np.stack(samples.chests(2, seed)), (5, 0.7, 0.7))))
    assert len(csv_rows(tmp_path / "exams.csv")) == 2


def test_an_array_without_geometry_is_refused_with_advice(client):
    with pytest.raises(CovidNetsError, match="Volume"):
        client.predict(np.stack(samples.chests(2)))


def test_bytes_and_paths_give_the_same_answer(client, tmp_path):
    (tmp_path / "good.png").write_bytes(picture(0))
    from_path, from_bytes = client.predict([tmp_path / "good.png", picture(0)]).slices
    assert from_path.probabilities == from_bytes.probabilities
    assert from_bytes.activation_maps.shape == (3, 2, 3)


def test_a_study_gets_one_verdict_however_it_is_packed(client, tmp_path):
    paths = samples.write_series(tmp_path / "series", seed=1, step=6)
    with zipfile.ZipFile(tmp_path / "series.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.name)
    samples.write_nifti(tmp_path / "volume.nii.gz", seed=1, step=6, axes="RIA")
    (tmp_path / "enhanced").write_bytes(
        samples.dicom_bytes(samples.enhanced_dataset(samples.chests(6, 1), step=6))
    )
    first, *others = [
        study for path in sorted(tmp_path.iterdir()) for study in client.predict(path).studies
    ]
    assert [study.probabilities for study in others] == [
        pytest.approx(first.probabilities, abs=1e-4)
    ] * 3


def test_pictures_form_a_study_only_when_asked(client, tmp_path):
    (tmp_path / "good.png").write_bytes(picture(0))
    (tmp_path / "cut.png").write_bytes(picture(0)[:2000])
    assert not client.predict(tmp_path).studies
    (study,) = client.predict(tmp_path, study_per_folder=True).studies
    assert (study.id, study.calibrated, study.unreadable_files) == (str(tmp_path), False, 1)
