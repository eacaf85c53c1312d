"""A study's verdict as a DICOM Structured Report, and its overlays as Secondary Captures."""

import io
import uuid
from importlib.metadata import version
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import UID, CTImageStorage

from covidnets.client.results import SliceResult, StudyResult
from covidnets.protocol import ModelInfo
from covidnets.reports.formats import NOTICE
from covidnets.reports.overlay import overlay
from covidnets.scans.guard import guarded
from covidnets.text import printable

# DICOM reserves coding schemes that start with 99 for private use.
_SCHEME = "99COVIDNETS"
# Anonymisers often delete these, but the standard wants them present, if only empty.
_IDENTITY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "IssuerOfPatientID"),
)


def as_dicom(study: StudyResult, model: ModelInfo) -> list[tuple[str, bytes]]:
    """File names and contents. They belong to the source's patient and study."""
    with guarded("source's DICOM header"):
        headers = {result: _header(result) for result in study.key_slices}
        datasets = {"report.dcm": _structured_report(study, model, list(headers.values()))}
        series = hd.UID()
        for number, (result, header) in enumerate(headers.items(), 1):
            picture = overlay(result, study.leading_class, model)[1]
            capture = _capture(np.asarray(picture), header, series, number)
            capture.ImageComments = f"Evidence for {study.leading_class}. {NOTICE}"
            datasets[f"overlay-{number}.dcm"] = _with_source(capture, result, header)
        return [(name, _encoded(dataset)) for name, dataset in datasets.items()]


def _header(result: SliceResult) -> Dataset:
    """Only what identifies the source, so that its other faults are not copied."""
    source = pydicom.dcmread(io.BytesIO(result.source.read()), stop_before_pixels=True, force=True)
    header = Dataset()
    for keyword in _IDENTITY:
        setattr(header, keyword, str(source.get(keyword) or ""))
    header.SOPClassUID = source.get("SOPClassUID") or CTImageStorage
    series = result.record.series
    stand_ins = {
        "StudyInstanceUID": series,
        "SeriesInstanceUID": series,
        "SOPInstanceUID": source.file_meta.get("MediaStorageSOPInstanceUID")
        or f"{series} {result.record.position}",
    }
    for keyword, stand_in in stand_ins.items():
        setattr(header, keyword, _valid_uid(str(source.get(keyword) or stand_in), keyword))
    return header


def _valid_uid(text: str, keyword: str) -> UID:
    """Anonymisers leave identifiers that are not UIDs. The same one always gets the same UID."""
    if UID(text).is_valid:
        return UID(text)
    return UID(f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, keyword + text).int}")


def _equipment(description: str) -> dict[str, Any]:
    return {
        "sop_instance_uid": hd.UID(),
        "manufacturer": "covidnets",
        "software_versions": version("covidnets"),
        "series_description": f"covidnets {description} (research use only)",
        "specific_character_set": "ISO_IR 192",
    }


def _concept(value: str, meaning: str) -> Code:
    return Code(value[:16], _SCHEME, meaning[:64])


def _structured_report(study: StudyResult, model: ModelInfo, headers: list[Dataset]) -> Dataset:
    algorithm = hd.sr.AlgorithmIdentification("covidnets", f"{model.id} ({model.engine})")
    probabilities = [
        hd.sr.Measurement(
            _concept(f"P-{name}", f"Probability of {name}"),
            share,
            codes.UCUM.NoUnits,
            algorithm_id=algorithm,
        )
        for name, share in study.probabilities.items()
    ]
    verdict = hd.sr.QualitativeEvaluation(
        _concept("VERDICT", "Verdict"), _concept(study.label, study.label)
    )
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(hd.UID(), "covidnets study verdict"),
        measurements=probabilities,
        qualitative_evaluations=[verdict],
        source_images=[
            hd.sr.SourceImageForMeasurementGroup(
                header.SOPClassUID, header.SOPInstanceUID, _frames(result)
            )
            for result, header in zip(study.key_slices, headers, strict=True)
        ],
    )
    doubts = (f"Uncertain: {doubt}." for doubt in study.uncertain_because)
    comment = " ".join([NOTICE, f"Source series {printable(study.id)}.", *doubts])
    group[0].ContentSequence.append(hd.sr.TextContentItem(codes.DCM.Comment, comment, "CONTAINS"))
    device = hd.sr.DeviceObserverIdentifyingAttributes(hd.UID(), name="covidnets")
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=Code("24627-2", "LN", "CT Chest"),
        imaging_measurements=[group],
    )
    return hd.sr.ComprehensiveSR(
        evidence=list({header.SOPInstanceUID: header for header in headers}.values()),
        content=content,
        series_instance_uid=hd.UID(),
        series_number=9001,
        instance_number=1,
        is_complete=True,
        **_equipment("verdict"),
    )


def _capture(
    pixels: np.typing.NDArray[np.uint8], header: Dataset, series: str, number: int
) -> Dataset:
    capture: Dataset = hd.sc.SCImage.from_ref_dataset(
        header,
        pixels,
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        # Slices are turned upright when they are read.
        patient_orientation=("L", "P"),
        series_instance_uid=series,
        series_number=9002,
        instance_number=number,
        **_equipment("overlays"),
    )
    capture.BodyPartExamined = "CHEST"
    return capture


def _with_source(capture: Dataset, result: SliceResult, header: Dataset) -> Dataset:
    def reference() -> Dataset:
        item = Dataset()
        item.ReferencedSOPClassUID = header.SOPClassUID
        item.ReferencedSOPInstanceUID = header.SOPInstanceUID
        return item

    source, series = reference(), Dataset()
    if frames := _frames(result):
        source.ReferencedFrameNumber = frames
    series.SeriesInstanceUID = header.SeriesInstanceUID
    series.ReferencedInstanceSequence = [reference()]
    capture.SourceImageSequence, capture.ReferencedSeriesSequence = [source], [series]
    return capture


def _frames(result: SliceResult) -> list[int] | None:
    return None if result.source.frame is None else [result.source.frame]


def _encoded(dataset: Dataset) -> bytes:
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
