"""A site's own evaluation and calibration, from a cohort folder and a labels file."""

import json
from pathlib import Path

import pytest

from covidnets import Client
from covidnets.commands.main import main
from covidnets.errors import DataError
from covidnets.repository import Repository
from covidnets.training.data.case_labels import CaseLabels
from tests import samples
from tests.models import CLASSES

PEOPLE = {f"{number:03}": CLASSES[number % 3] for number in range(15)}
LABELS = "patient_id,label\n" + "".join(f"{name},{label}\n" for name, label in PEOPLE.items())


def write_exam(root, patient, accession, date="20200101", series=("only",)):
    for name in series:
        samples.write_series(
            root / accession / name,
            count=2,
            seed=int(patient) % 4,
            series=accession + name,
            PatientID=patient,
            AccessionNumber=accession,
            StudyDate=date,
            StudyInstanceUID=samples.make_uid(accession),
        )


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Patient 000 has two series and a later exam, and 099 has no label."""
    root = tmp_path_factory.mktemp("cohort")
    write_exam(root, "000", "A000", series=("thin", "thick"))
    write_exam(root, "000", "A-later", date="20210101")
    for patient in (*list(PEOPLE)[1:], "099"):
        write_exam(root, patient, f"A{patient}")
    return root


def evaluated(cohort, server, folder, labels, *options):
    (folder / "labels.csv").write_text(labels)
    arguments = [f"--labels={folder}/labels.csv", f"--url={server.url}", *options]
    assert main(["evaluate", str(cohort), *arguments, f"--output={folder}/report.json"]) == 0
    return json.loads((folder / "report.json").read_text())


def test_patients_are_counted_once_and_every_case_can_be_opened(cohort, server, tmp_path, capsys):
    labels = LABELS + "777,healthy\n"
    report = evaluated(cohort, server, tmp_path, labels, f"--reports={tmp_path}/reports")
    with Client(server.url) as client:
        given = {exam.accession_number: exam.label for exam in client.exams(cohort)}
    right = sum(given[f"A{patient}"] == label for patient, label in PEOPLE.items())
    assert (report["patients"]["count"], report["patients"]["right"]) == (15, right)
    assert [case["accession_number"] for case in report["cases"] if not case["counted"]] == [
        "A-later"
    ]
    assert report["labels_without_scans"] == ["777"]
    printed = capsys.readouterr().out
    for case in report["cases"]:
        assert case["label"] == given[case["accession_number"]]
        assert Path(case["report"]).is_file()
        assert case["report"] in printed


def test_labels_by_accession_may_only_rule_a_class_out(cohort, server, tmp_path):
    report = evaluated(cohort, server, tmp_path, "Accession No.;Diagnosis\na-later;Non-COVID\n")
    (case,) = report["cases"]
    assert (case["patient_id"], case["truth"], case["counted"]) == ("000", "healthy or other", True)


def test_a_label_without_its_zeros_goes_to_one_patient_only(server, tmp_path):
    for patient in ("7", "07", "008"):
        write_exam(tmp_path / "scans", patient, f"A{patient}")
    report = evaluated(tmp_path / "scans", server, tmp_path, "Patient,Label\n7,covid\n8.0,other\n")
    assert sorted(case["patient_id"] for case in report["cases"]) == ["008", "7"]


def test_a_volume_is_labelled_by_its_name(server, tmp_path):
    (tmp_path / "scans").mkdir()
    samples.write_nifti(tmp_path / "scans/case 1.nii.gz", count=2)
    report = evaluated(tmp_path / "scans", server, tmp_path, "patient_id,label\nCase 1,covid\n")
    assert report["patients"]["count"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient_id,label\n1,positive\n", "line 2: the label must be one of covid"),
        ("patient_id,label\n1,covid\n1,other\n", "line 3: an earlier line"),
        ("name,label\n1,covid\n", "needs a patient_id or an accession_number"),
        ("patient_id,label\n2.02004E+13,covid\n", "a spreadsheet has rounded"),
        ("patient_id,label\n1,\n", "holds no labels"),
    ],
)
def test_wrong_labels_are_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        CaseLabels(tmp_path / "labels.csv", CLASSES)


def test_one_command_calibrates_what_predict_uses_and_refuses_too_few(
    cohort, repository, tmp_path, capsys
):
    labels, output = tmp_path / "labels.csv", tmp_path / "site.calibration"
    command = ["calibrate", str(cohort), f"--labels={labels}", f"--repository={repository}"]
    command += [f"--output={output}"]
    labels.write_text(LABELS.replace("014,", "777,"))
    assert main(command) == 1
    assert "at least 5 people of each class" in capsys.readouterr().err
    assert (output.exists(), Repository(repository).numbers()) == (False, [1])
    labels.write_text(LABELS)
    assert (main(command), main(command)) == (0, 2)
    with Client(repository=repository) as client:
        prediction = client.predict(cohort / "A001")
    assert (prediction.model.version, prediction.studies[0].calibrated) == (2, True)
