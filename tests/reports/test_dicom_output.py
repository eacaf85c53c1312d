"""Structured Reports and Secondary Captures."""

import io
import shutil
import warnings
from dataclasses import replace

import msgspec
import numpy as np
import pydicom
import pytest
from PIL import Image, ImageDraw

from covidnets import Client, write_output
from covidnets.reports import overlay
from covidnets.reports.dicom_output import as_dicom
from covidnets.reports.dicom_values import conforming
from tests import samples
from tests.reports.studies import MODEL, PEAK, study_of
from tests.reports.validator import figures, texts, validator_errors


def objects(study, model=MODEL, replaces=None):
    replaces = replaces and samples.dicom_bytes(replaces)
    return [pydicom.dcmread(io.BytesIO(data)) for _, data in as_dicom(study, model, replaces)]


def uids(datasets):
    return {uid for each in datasets for uid in (each.SOPInstanceUID, each.SeriesInstanceUID)}


def checked(folder, datasets):
    for number, dataset in enumerate(datasets):
        dataset.save_as(folder / f"output-{number}")
    assert validator_errors(folder.glob("output-*")) == []
    return datasets


def odd_study(folder, **attributes):
    """A study whose files hold these values as they are, conforming or not."""
    folder.mkdir()
    dataset = samples.ct_dataset(samples.chest(), SpecificCharacterSet="ISO_IR 192")
    for keyword, text in attributes.items():
        del dataset[dataset.setdefault(keyword).tag]
        if text is not None:
            tag, raw = pydicom.tag.Tag(keyword), text.encode() + b" " * (len(text.encode()) % 2)
            kind = pydicom.datadict.dictionary_VR(tag)
            dataset[tag] = pydicom.dataelem.RawDataElement(tag, kind, len(raw), raw, 0, False, True)
    with warnings.catch_warnings(action="ignore"):
        (folder / "IM1").write_bytes(samples.dicom_bytes(dataset))
    return study_of(folder)


@pytest.fixture
def study(tmp_path):
    samples.write_series(tmp_path / "scan", 3, IssuerOfPatientID="NORTH")
    return study_of(tmp_path / "scan", keys=(0, 2))


def test_objects_reference_their_source_and_pass_an_independent_validator(server, tmp_path):
    samples.write_series(tmp_path / "scan", seed=1, step=12)
    enhanced = samples.enhanced_dataset(samples.chests(3), step=12, PatientID="ANOTHER")
    (tmp_path / "enhanced.dcm").write_bytes(samples.dicom_bytes(enhanced))
    with Client(server.url) as client:
        prediction = client.predict([tmp_path / "scan", tmp_path / "enhanced.dcm"])
    write_output(prediction, folder := tmp_path / "results", dicom=True)
    files = list(folder.glob("study-*/*.dcm"))
    assert (len(files), validator_errors(files)) == (9, [])

    study = prediction.studies[0]
    source = pydicom.dcmread(study.key_slices[0].path)
    report, capture = (
        pydicom.dcmread(folder / "study-1" / name) for name in ("report.dcm", "overlay-1.dcm")
    )
    for dataset in (report, capture):
        assert dataset.StudyInstanceUID == source.StudyInstanceUID
        assert dataset.PatientName == source.PatientName
    evidence = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0]
    assert evidence.SeriesInstanceUID == study.id
    assert capture.ReferencedSeriesSequence[0].SeriesInstanceUID == study.id
    assert capture.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
    found = {name: figures(report)[f"P-{name}"] for name in study.probabilities}
    assert found == pytest.approx(study.probabilities)
    image = pydicom.dcmread(folder / "study-2/overlay-1.dcm").SourceImageSequence[0]
    assert image.ReferencedFrameNumber == prediction.studies[1].key_slices[0].source.frame


def test_so_do_those_of_real_anonymised_scans(server, real_data, tmp_path, caplog):
    with Client(server.url) as client:
        prediction = client.predict(real_data / "dicom")
    write_output(prediction, tmp_path, dicom=True)
    files = list(tmp_path.glob("study-*/*.dcm"))
    assert (len(files), validator_errors(files)) == (23, [])
    assert not caplog.records, "their identifiers are invalid, and pydicom would quote them"


def test_the_report_gives_the_extent_and_what_was_seen(study):
    report, *captures = objects(study)
    expected = {"P-covid": 0.9, "P-healthy": 0.05, "P-other": 0.05, "SLICES": 3}
    assert figures(report) == expected | {"OPACITY": 12.5, "LENGTH": 72}
    assert "learnt from COVID-19 only" in " ".join(texts(report))
    assert [each.IssuerOfPatientID for each in (report, *captures)] == ["NORTH"] * 3
    assert figures(objects(replace(study, opacity_percent=None, length_mm=None))[0]) == expected


def test_a_capture_explains_itself(study, monkeypatch):
    drawn, draw = [], ImageDraw.ImageDraw.text

    def noting(self, place, text, *arguments, **options):
        drawn.append(text)
        draw(self, place, text, *arguments, **options)
        assert self.textbbox(place, text, options.get("font"))[2] <= self.im.size[0]

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", noting)
    doubts = ("the scan does not cover both whole lungs", "the networks disagree") * 2
    capture = objects(replace(study, label="uncertain", uncertain_because=doubts))[1]
    for words in ("verdict: uncertain", *doubts, "RESEARCH ONLY", "evidence for covid", "Image 1"):
        assert words in " ".join(drawn)
    assert {"R", "L"} < set(drawn)
    assert (capture.pixel_array[:30] == 255).all(-1).any(), "the heading is in the pixels"


def test_a_map_lands_where_the_networks_saw_it(study):
    result = study.slices[0]
    tint = overlay.evidence(result, "covid", MODEL)
    red = np.asarray(overlay.tinted(Image.new("L", (512, 512)), tint, result, MODEL))[..., 0]
    assert np.argwhere(red == red.max()).mean(0) == pytest.approx(PEAK, abs=1.5)
    assert red.max() == pytest.approx(255 * overlay.FULL_TINT, abs=2)
    assert not red[:100].any()
    assert not overlay.evidence(result, "other", MODEL).any()


@pytest.mark.parametrize(
    ("keyword", "given", "written"),
    [
        *(("PatientSex", *pair) for pair in (("U", ""), ("Male", "M"), ("f", "F"), ("Mujer", ""))),
        *(("PatientBirthDate", text, "") for text in ("00000000", "ANON", "19700230", "1970")),
        ("PatientBirthDate", "01/02/1970", ""),
        ("StudyDate", "2020.04.01", "20200401"),
        ("StudyTime", "12:30:00", "123000"),
        ("StudyTime", "9:30", "0930"),
        ("StudyTime", "123000.123456789", "123000.123456"),
        ("StudyTime", "256100", ""),
        ("PatientName", "Müller^Zoë=ミュラー", "Müller^Zoë=ミュラー"),
        ("PatientName", "a^b^c^d^e^f", "a^b^c^d^e"),
        ("ReferringPhysicianName", "One\\Two\r\n", "One Two"),
    ],
)
def test_odd_values_are_respelt_or_left_empty(keyword, given, written):
    assert conforming(keyword, given) == written


def test_long_identifiers_stay_apart():
    one, two = (conforming("AccessionNumber", "ACC-2020-04-01-000" + end) for end in "12")
    assert len(one) == len(two) == 16
    assert one != two


@pytest.mark.parametrize(
    "attributes",
    [
        {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyTime": "12:30:00"},
        {"PatientSex": "Male", "PatientBirthDate": "ANON", "StudyDate": "2020-04-01"},
        {"PatientName": "ANON", "ReferringPhysicianName": "A\\B", "StudyID": "x" * 40},
        {"PatientName": "n" * 99, "AccessionNumber": "1" * 30, "StudyDescription": "d\n" * 50},
        {"PatientName": "Müller^Zoë", "IssuerOfPatientID": "i" * 99, "StudyTime": "noon"},
        {"SeriesInstanceUID": None},
        {"SeriesInstanceUID": None, "StudyInstanceUID": None, "PatientName": None},
        {"SeriesInstanceUID": "ANON", "StudyInstanceUID": "1.02.3", "SOPInstanceUID": "1." * 40},
    ],
)
def test_no_odd_attribute_loses_the_output(tmp_path, attributes, caplog):
    study = odd_study(tmp_path / "scan", **attributes)
    caplog.clear()
    with warnings.catch_warnings(action="error", category=UserWarning):
        report, capture = checked(tmp_path, objects(study))
    assert report.PatientID == capture.PatientID == samples.PATIENT_ID
    assert report.StudyInstanceUID == capture.StudyInstanceUID
    assert not caplog.records


def test_patients_with_one_invalid_study_uid_get_studies_of_their_own(tmp_path):
    studies = (odd_study(tmp_path / id, PatientID=id, StudyInstanceUID="ANON") for id in "AB")
    assert len({objects(study)[0].StudyInstanceUID for study in studies}) == 2


def test_a_refilled_folder_never_lends_its_patient_or_pictures(study, tmp_path, caplog):
    samples.write_series(tmp_path / "scan", 2, seed=1, PatientName="Next^One", PatientID="NEXT")
    report, capture = objects(study)
    assert report.PatientName == capture.PatientName == samples.PATIENT_NAME
    assert capture.InstanceNumber == 2
    assert "lacks overlay 1" in caplog.text


def test_pictures_have_no_dicom_output(tmp_path):
    Image.new("L", (512, 512)).save(tmp_path / "slice.png")
    assert as_dicom(study_of(tmp_path / "slice.png"), MODEL) == []


def test_uids_follow_from_the_scan_the_model_and_the_label(study, tmp_path):
    first = uids(objects(study))
    copy = shutil.copytree(tmp_path / "scan", tmp_path / "copy")
    assert uids(objects(study_of(copy, keys=(0, 2)))) == first
    samples.write_series(copy, 3, series="scan", IssuerOfPatientID="NORTH", PatientID="NEXT")
    for changed in (
        objects(study, msgspec.structs.replace(MODEL, id="another")),
        objects(replace(study, label="uncertain")),
        objects(replace(study, slices=study.slices[::2])),
        objects(study_of(copy)),
    ):
        assert not uids(changed) & first


def test_a_correction_says_what_it_replaces(study, tmp_path):
    earlier = objects(replace(study, slices=study.slices[::2]))[0]
    assert "PredecessorDocumentsSequence" not in objects(study, replaces=objects(study)[0])[0]
    corrected = checked(tmp_path, objects(study, replaces=earlier))
    assert uids(corrected) == uids(objects(study))
    for report, capture, _ in (corrected, objects(study, replaces=corrected[0])):
        named = texts(report.PredecessorDocumentsSequence[0], "ReferencedSOPInstanceUID")
        assert named == [earlier.SOPInstanceUID]
        assert f"replaces report {earlier.SOPInstanceUID}" in capture.ImageComments
        assert "corrected" in report.SeriesDescription
