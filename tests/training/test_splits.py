import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from covidnets.errors import DataError
from covidnets.imaging.canvas import CanvasSize
from covidnets.training.data.data_sets import divide
from covidnets.training.data.examples import load_examples
from covidnets.training.data.folders import find_folders
from covidnets.training.data.labels import classes_of
from covidnets.training.data.same_person import find_people
from covidnets.training.data.split_file import Entry, read_split, write_split
from covidnets.training.data.splitting import make_split
from tests import samples as scans
from tests.training.people import person


def test_the_download_is_read_with_its_traps(data):
    folders = find_folders(data)
    assert classes_of(each.label for each in folders) == ("covid", "healthy", "other")
    assert [len(list(folder.readable())) for folder in folders] == [2] * 12


def test_slices_without_patient_folders_are_refused(data, tmp_path):
    for label in ("Covid", "Healthy"):
        shutil.copytree(data / "New_Data_CoV2" / label / "Patient", tmp_path / label)
    with pytest.raises(DataError, match="outside any patient folder"):
        find_folders(tmp_path)


def test_sides_of_a_split_are_not_taken_for_classes(tmp_path):
    for side in ("train", "Test"):
        (tmp_path / side / "covid/patient").mkdir(parents=True)
    with pytest.raises(DataError, match="side of a split"):
        find_folders(tmp_path)


def test_scanner_slices_without_lung_and_empty_folders_are_left_out(tmp_path):
    scans.write_series(tmp_path / "Control/one", count=2)
    belly = scans.ct_dataset(np.zeros((512, 512), np.int16), -50, "one")
    (tmp_path / "Control/one/belly.dcm").write_bytes(scans.dicom_bytes(belly))
    (tmp_path / "COVID-19/empty").mkdir(parents=True)
    folders = find_folders(tmp_path)
    assert [(each.label, len(list(each.readable()))) for each in folders] == [
        ("covid", 0),
        ("healthy", 2),
    ]
    assert find_people(folders) == [folders[1:]]


def test_each_volume_in_a_patients_folder_is_a_study(tmp_path):
    for name in ("covid/a/first.nii", "covid/a/second.nii", "healthy/b/first.nii"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        scans.write_nifti(tmp_path / name, count=2)
    entries = [Entry(folder, folder.name, False) for folder in find_folders(tmp_path)]
    examples = load_examples(entries, ("covid", "healthy"), CanvasSize(), "validation")
    assert examples.studies.tolist() == [0, 0, 1, 1, 2, 2]


def test_refused_scanner_slices_count_within_the_lungs_and_where_none_passes(tmp_path):
    scans.write_series(tmp_path / "covid/one", count=2, step=10)
    (tmp_path / "healthy/two").mkdir(parents=True)
    for name, position in (
        ("covid/one/inside", 5),
        ("covid/one/below", -5),
        ("healthy/two/all", 0),
    ):
        solid = scans.ct_dataset(np.zeros((512, 512), np.int16), position, "one")
        (tmp_path / f"{name}.dcm").write_bytes(scans.dicom_bytes(solid))
    counted = [each for folder in find_folders(tmp_path) for each in folder.slices()]
    assert [(Path(source.path).stem, bool(found)) for source, _, found in counted] == [
        ("IM0001", True),
        ("IM0002", True),
        ("inside", True),
        ("all", False),
    ]


def test_a_person_in_another_window_and_size_stays_on_one_side(data, tmp_path):
    root = shutil.copytree(data / "New_Data_CoV2", tmp_path / "data")
    (root / "Covid/Again").mkdir()
    for path in (root / "Covid/Patient").iterdir():
        grey = np.asarray(Image.open(path).convert("L").resize((400, 400)), float)
        Image.fromarray((1.2 * grey - 40).clip(0, 255).astype(np.uint8)).save(
            root / "Covid/Again" / path.name
        )
    entries = make_split(find_folders(root))
    again, original = entries[:2]
    assert (again.person, again.test, again.fold) == (original.person, original.test, original.fold)
    assert len({entry.person for entry in entries}) == 12
    for label in ("covid", "healthy", "other"):
        assert {entry.fold for entry in entries if entry.folder.label == label} == {None, 0, 1}

    write_split(entries, tmp_path / "split.csv")
    read = read_split(tmp_path / "split.csv", find_folders(root))
    assert [(each.folder, each.test, each.fold) for each in read] == [
        (each.folder, each.test, each.fold) for each in entries
    ]


def visits(root, patient_ids):
    """A folder for each ID. No two show the same chest."""
    for index, patient in enumerate(patient_ids):
        (folder := root / f"covid/visit{index}").mkdir(parents=True)
        hounsfield = (person(index).astype(np.int16) * 6.25 - 1400).astype(np.int16)
        scan = scans.ct_dataset(hounsfield.clip(-1024), 0, f"visit{index}", PatientID=patient)
        (folder / "1.dcm").write_bytes(scans.dicom_bytes(scan))
    return find_folders(root)


def test_visits_with_one_patient_id_are_one_person_but_a_placeholder_joins_nobody(tmp_path):
    first, second, third, fourth = visits(tmp_path / "real", "ABAC")
    assert find_people([first, second, third, fourth]) == [[first, third], [second], [fourth]]
    assert len(find_people(visits(tmp_path / "anonymous", ["ANON"] * 4))) == 4
    leaking = [Entry(first, "1", False, 0), Entry(second, "2", False, 1), Entry(third, "3", True)]
    with pytest.raises(DataError, match="visit2 has the Patient ID of a folder on another side"):
        divide(leaking, 0)


@pytest.mark.parametrize("column", ["patient", "patient_id", "Person ID", "PatientID", "Subject"])
def test_a_person_column_by_another_name_is_checked_for_leaks(data, tmp_path, column):
    text = (data / "split.csv").read_text().replace("person", column)
    text = text.replace("Covid,Covid/Patient (4),", "Covid,Covid/Patient,")
    (tmp_path / "split.csv").write_text(text)
    with pytest.raises(DataError, match="two splits or folds"):
        read_split(tmp_path / "split.csv", find_folders(data))


def test_the_known_repeats_in_the_papers_data_are_found(real_data):
    groups = [
        ("Healthy", 2, 3),
        ("Healthy", 4, 6, 7),
        ("Healthy", 9, 10),
        ("Covid", 73, 74),
        ("Others", 3, 4),
    ]
    groups += [("Healthy", 32), ("Covid", 26), ("Healthy", 40)]  # The likest strangers.
    expected = {frozenset(f"{label}/Patient ({n})" for n in numbers) for label, *numbers in groups}
    folders = [
        each
        for each in find_folders(real_data / "sars-cov-2-ct")
        if any(each.name in g for g in expected)
    ]
    assert {frozenset(each.name for each in person) for person in find_people(folders)} == expected


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "Our split, final\n\n" + text.replace("\n", "\n,,,\n\n"),
        lambda text: text.replace(",", " , ").replace("/", "\\"),
        lambda text: text.replace("train,1", "Train,1.0").replace("folder,label", "Folder,LABEL"),
    ],
)
def test_a_split_file_as_people_save_it_reads_the_same(data, tmp_path, saved):
    (tmp_path / "split.csv").write_bytes(saved((data / "split.csv").read_text()).encode())
    folders = find_folders(data)
    assert read_split(tmp_path / "split.csv", folders) == read_split(data / "split.csv", folders)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Covid,Covid/Patient (4),", "Covid,Covid/Patient,", "two splits or folds"),
        (
            "Covid/Patient (2),Covid",
            "Covid/Nobody,Covid",
            "line 3: 'Covid/Nobody' is not one folder",
        ),
        ("Covid/Patient (2),Covid", "Covid/Patient,Covid", "listed twice"),
        ("Covid/Patient (2),Covid", "Covid/Patient (2),Healthy", "the label is 'Healthy'"),
        ("test,", "holdout,", "train or test"),
        ("train,1", "train,one", "whole number"),
        ("folder,", "directory,", "no header"),
        ("site", "format_version", "needs a later covidnets"),
    ],
)
def test_a_wrong_split_file_is_refused_with_the_cause(data, tmp_path, old, new, message):
    (tmp_path / "split.csv").write_text((data / "split.csv").read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        read_split(tmp_path / "split.csv", find_folders(data))
