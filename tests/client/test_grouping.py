"""Whose result is it? Against the real Triton."""

import shutil
from functools import partial

import pytest

from tests import samples
from tests.exams import write_exam

SHARED = {"StudyInstanceUID": "1.2.3", "series": "everybody's"}
NO_UIDS = {"StudyInstanceUID": None, "SeriesInstanceUID": None, "SOPInstanceUID": "1.2"}
NOBODY = {"patient": "", "PatientName": "", "PatientBirthDate": ""}


def sizes(prediction):
    """For each exam, how many slices its studies have."""
    assert len({study.id for study in prediction.studies}) == len(prediction.studies)
    assert len({exam.id for exam in prediction.exams}) == len(prediction.exams)
    return [[len(study.slices) for study in exam.studies] for exam in prediction.exams]


def test_slices_are_grouped_by_series_and_ordered_by_position(client, tmp_path):
    blank = samples.chest() * 0 - 1000
    files = {"a": ("one", 20), "b": ("two", 0), "c": ("one", -5), "d": ("one", 7), "e": ("one", 3)}
    for name, (series, position) in files.items():
        pixels = blank if name == "e" else samples.chest()
        dataset = samples.ct_dataset(pixels, position, series, SOPInstanceUID="1.2.3")
        (tmp_path / name).write_bytes(samples.dicom_bytes(dataset))
    prediction = client.predict(tmp_path)
    assert [each.path[-1] for each in prediction.slices] == list("cedab")
    assert sizes(prediction) == [[4, 1]]


def test_folders_share_a_study_unless_they_repeat_it_or_differ_in_study(client, tmp_path):
    for name, first, study in (("a", 0, "1.1"), ("b", 1, "1.1"), ("c", 0, "1.1"), ("d", 9, "1.2")):
        positions = first, first + 2
        own = {"StudyInstanceUID": study, "InstanceNumber": positions.__getitem__}
        write_exam(tmp_path / name, positions=positions, **own)
    for names, expected in (("ab", [[4]]), ("ac", [[2, 2]]), ("ad", [[2], [2]])):
        assert sizes(client.predict([tmp_path / name for name in names])) == expected


@pytest.mark.parametrize("identifiers", [SHARED, NO_UIDS], ids=["equal UIDs", "no UIDs"])
@pytest.mark.parametrize("flat", [False, True], ids=["own folders", "one folder"])
def test_patients_are_never_merged(client, tmp_path, identifiers, flat):
    for seed, patient in enumerate("ABC"):
        folder = tmp_path if flat else tmp_path / patient
        write_exam(folder, patient, range(seed, 40, 10), seed, patient, **identifiers)
    prediction = client.predict(tmp_path)
    assert sizes(prediction) == [[4]] * 3
    for exam, patient in zip(prediction.exams, "ABC", strict=True):
        assert {exam.patient_id, *(each.path[-6] for each in exam.chosen.slices)} == {patient}


@pytest.mark.parametrize("offset", [0, 1], ids=["same positions", "another field of view"])
def test_nor_are_those_whom_an_anonymiser_made_equal(client, tmp_path, offset):
    for seed, patient in enumerate("ABC"):
        spacing = [(4 + seed * offset / 10) * samples.SPACING] * 2
        for series in ("lung", "soft"):
            own = NOBODY | SHARED | {"series": series, "PixelSpacing": spacing}
            positions = range(seed * offset, 40, 10)
            write_exam(tmp_path / patient / series, positions=positions, seed=seed, **own)
    prediction = client.predict(tmp_path)
    assert sizes(prediction) == [[4, 4]] * 3
    assert [exam.path for exam in prediction.exams] == [str(tmp_path / each) for each in "ABC"]


@pytest.mark.parametrize("identifiers", [SHARED, NO_UIDS], ids=["equal UIDs", "no UIDs"])
@pytest.mark.parametrize(("shift", "step"), [(1, 10), (40, 10), (0, 0)])
def test_nor_those_whose_slices_share_only_their_numbers(
    client, tmp_path, identifiers, shift, step
):
    alike = {"patient": "ANON", "StudyDate": "19000101"} | identifiers
    for seed, folder in enumerate("AB"):
        positions = [seed * shift + index * step for index in range(4)]
        write_exam(tmp_path / folder, positions=positions, seed=seed, **alike)
    assert sizes(client.predict(tmp_path)) == [[4], [4]]


@pytest.mark.parametrize("keyword", ["SeriesNumber", "ConvolutionKernel"])
def test_interleaved_series_of_one_uid_stay_apart(client, tmp_path, keyword):
    for seed, name in enumerate("12"):
        write_exam(tmp_path, "A", range(seed, 40, 10), seed, name, **{keyword: name})
    assert sizes(client.predict(tmp_path)) == [[4, 4]]


@pytest.mark.parametrize(
    ("numbers", "positions", "expected"),
    [
        ((1, 2), range(0, 40, 10), [4, 4]),
        ((1, 2), range(5, 40, 10), [4, 4]),
        ((None, None), range(0, 40, 10), [4, 4]),
        ((None, None), range(30, -10, -10), [4, 4]),
        ((1, 2), range(40, 80, 10), [8]),
        ((1, 2), range(500, 540, 10), [4, 4]),
    ],
    ids=["repeated", "interleaved", "unnumbered", "reversed", "step and shoot", "far apart"],
)
def test_acquisitions_in_one_series(client, tmp_path, numbers, positions, expected):
    write_exam(tmp_path, name="a", AcquisitionNumber=numbers[0])
    later = {"AcquisitionNumber": numbers[1], "InstanceNumber": lambda index: index + 5}
    write_exam(tmp_path, positions=positions, seed=1, name="b", **later)
    prediction = client.predict(tmp_path)
    assert sizes(prediction) == [expected]
    for study in prediction.studies:
        assert len({each.path[-6] for each in study.slices}) == 3 - len(expected)


@pytest.mark.parametrize("other", ["a copy", "z copy", "series"])
def test_a_stray_copy_changes_nothing(client, tmp_path, other):
    paths = write_exam(tmp_path / "series")
    (clean,) = client.predict(tmp_path).exams
    (tmp_path / other).mkdir(exist_ok=True)
    shutil.copy(paths[1], tmp_path / other / "copy.dcm")
    prediction = client.predict(tmp_path)
    assert (sizes(prediction), len(prediction.slices)) == ([[4]], 5)
    (exam,) = prediction.exams
    assert (exam.id, exam.path, exam.probabilities) == (clean.id, clean.path, clean.probabilities)


@pytest.mark.parametrize("renewed", [["series"], ["series", "StudyInstanceUID"]])
def test_new_uids_in_every_file_still_give_whole_series(client, tmp_path, renewed):
    for patient, number in (("A", 1), ("A", 2), ("B", 1)):
        uids = {key: partial(samples.make_uid, patient, number) for key in renewed}
        write_exam(tmp_path, patient, name=f"{patient}{number}-", SeriesNumber=number, **uids)
    prediction = client.predict(tmp_path)
    assert [size for exam in sizes(prediction) for size in exam] == [4, 4, 4]
    assert [exam.patient_id for exam in prediction.exams] == ["A", "B"]


def test_also_when_each_file_has_a_folder(client, tmp_path):
    for path in write_exam(tmp_path, series=samples.make_uid):
        (tmp_path / path.stem).mkdir()
        path.rename(tmp_path / path.stem / "image.dcm")
    assert sizes(client.predict(tmp_path)) == [[4]]


def test_one_acquisition_never_fills_the_gaps_of_another(client, tmp_path):
    damaged = write_exam(tmp_path, name="a")[1]
    damaged.write_bytes(cut_pixels(damaged.read_bytes()))
    write_exam(tmp_path, seed=1, name="b", InstanceNumber=lambda index: index + 5)
    studies = client.predict(tmp_path).studies
    assert [{each.path[-6] for each in study.slices} for study in studies] == [{"a"}, {"b"}]
    assert [study.unreadable_files for study in studies] == [1, 0]


def test_equal_positions_do_not_split_a_series(client, tmp_path):
    write_exam(tmp_path, positions=[0] * 6)
    assert sizes(client.predict(tmp_path)) == [[6]]


def cut_pixels(data):
    return data[:9000]


DAMAGE = {
    "pixels cut": cut_pixels,
    "header cut": lambda data: data[:400],
    "empty": lambda data: b"",
    "zero-filled": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("folder", ["one", "two"], ids=["beside it", "in a folder of their own"])
def test_a_study_owns_up_to_its_damaged_files(client, tmp_path, damage, folder):
    paths = write_exam(tmp_path / "one", positions=range(0, 160, 20))
    (tmp_path / folder).mkdir(exist_ok=True)
    for index, path in enumerate(paths[1::2]):
        (tmp_path / folder / f"Z{index}").write_bytes(DAMAGE[damage](path.read_bytes()))
        path.unlink()
    (study,) = client.predict(tmp_path).studies
    assert (study.label, study.unreadable_files) == ("uncertain", 4)
    assert "could not be read" in " ".join(study.uncertain_because)


def test_damage_costs_no_other_patient_anything(client, tmp_path):
    for patient in "ABC":
        paths = write_exam(tmp_path / patient, patient)
    for path in paths:
        path.write_bytes(b"")
    for path in write_exam(tmp_path / "A", "D", name="D"):
        path.write_bytes(cut_pixels(path.read_bytes()))
    (tmp_path / "A/volume.nii.gz").write_bytes(b"\x1f\x8b broken")
    prediction = client.predict(tmp_path)
    assert [study.unreadable_files for study in prediction.studies] == [0, 0]
    failed = [exam for exam in prediction.exams if exam.label == "no-result"]
    assert [(exam.patient_id, exam.path) for exam in failed] == [
        ("D", str(tmp_path / "A")),
        ("", str(tmp_path / "A/volume.nii.gz")),
        ("", str(tmp_path / "C")),
    ]
    assert all(exam.reason.startswith("no slice could be classified") for exam in failed)
