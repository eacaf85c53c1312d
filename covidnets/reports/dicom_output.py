"""A study's verdict as a DICOM Structured Report, and its key slices as Secondary Captures."""

import io
import logging
from importlib.metadata import version
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset, dcmread
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import CTImageStorage, SecondaryCaptureImageStorage

from covidnets.client.identity import is_dicom, patient_of
from covidnets.client.results import SliceResult, StudyResult
from covidnets.protocol import ModelInfo
from covidnets.reports import overlay
from covidnets.reports.capture import draw_capture
from covidnets.reports.dicom_values import conforming, derived_uid, is_uid
from covidnets.reports.formats import NOTICE
from covidnets.scans.header import Header
from covidnets.text import printable

log = logging.getLogger(__name__)

_MAKER = "covidnets"
# DICOM reserves coding schemes that start with 99 for private use.
_SCHEME = "99COVIDNETS"
_PERCENT, _MILLIMETRE = Code("%", "UCUM", "percent"), Code("mm", "UCUM", "mm")
_SLICES = Code("{slices}", "UCUM", "slices")
_OPTIONAL = ("IssuerOfPatientID", "StudyDescription")


def as_dicom(
    study: StudyResult, model: ModelInfo, replaces: bytes | None = None
) -> list[tuple[str, bytes]]:
    """File names and contents, in the source's patient and study; none unless it is DICOM.

    `replaces` is the exam's earlier report. If this result differs, it says that it replaces it.
    """
    if not is_dicom(study.key_slices[0].source):
        return []
    result = _Result(study, model, dcmread(io.BytesIO(replaces)) if replaces else None)
    datasets = {"report.dcm": result.report()}
    for number, key_slice in enumerate(study.key_slices, 1):
        if capture := result.capture(key_slice, number):
            datasets[f"overlay-{number}.dcm"] = capture
        else:
            log.warning("a DICOM result lacks overlay %d: its file has changed or gone", number)

    # highdicom refuses or warns about odd values, quoting them, so it never sees the real ones.
    patient = study.header.patient_and_study()
    del patient["StudyInstanceUID"]
    for keyword, text in patient.items():
        if (value := conforming(keyword, text)) or keyword not in _OPTIONAL:
            for dataset in datasets.values():
                setattr(dataset, keyword, value)
    return [(name, _encoded(dataset)) for name, dataset in datasets.items()]


def is_our_result(header: Header) -> bool:
    return header.modality in ("SR", "OT") and header.series_description.startswith(f"{_MAKER} ")


class _Result:
    """The objects of one verdict. Their UIDs follow from the scan, the model and the label."""

    def __init__(self, study: StudyResult, model: ModelInfo, earlier: Dataset | None) -> None:
        self._study, self._model = study, model
        header = study.header
        self._patient = patient_of(header), header.issuer
        # Not paths, which a copy changes, nor probabilities, whose last digits a GPU may change.
        self._scan = derived_uid(header.study_uid, *sorted(set(map(_fingerprint, study.slices))))
        self._seed = self._patient, self._scan, model.id, study.label

        self._predecessors: list[Dataset] = []
        if earlier and earlier.SOPInstanceUID == self._uid("report"):
            self._predecessors = _predecessors_of(earlier)
        elif earlier:
            self._predecessors = [earlier]

    def report(self) -> Dataset:
        study = self._study
        sources = [self._source(result) for result in study.key_slices]
        verdict = hd.sr.QualitativeEvaluation(
            _concept("VERDICT", "Verdict"), _concept(study.label, study.label)
        )
        group = hd.sr.MeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(self._uid("tracking"), "covidnets study verdict"),
            measurements=self._measurements(),
            qualitative_evaluations=[verdict],
            source_images=[
                hd.sr.SourceImageForMeasurementGroup(
                    source.SOPClassUID, source.SOPInstanceUID, _frames(result, source)
                )
                for result, source in zip(study.key_slices, sources, strict=True)
            ],
        )
        comments = [
            NOTICE,
            f"Source series {sources[0].SeriesInstanceUID}: {overlay.coverage(study)}.",
            *(f"Uncertain: {doubt}." for doubt in study.uncertain_because),
            *[overlay.OPACITY_CAVEAT] * (study.opacity_percent is not None),
            *self._corrections(),
        ]
        group[0].ContentSequence.append(
            hd.sr.TextContentItem(codes.DCM.Comment, printable(" ".join(comments)), "CONTAINS")
        )
        device = hd.sr.DeviceObserverIdentifyingAttributes(derived_uid(_MAKER), name=_MAKER)
        content = hd.sr.MeasurementReport(
            hd.sr.ObservationContext(
                observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
            ),
            procedure_reported=Code("24627-2", "LN", "CT Chest"),
            imaging_measurements=[group],
        )
        return hd.sr.ComprehensiveSR(
            evidence=list({source.SOPInstanceUID: source for source in sources}.values()),
            content=content,
            is_complete=True,
            previous_versions=self._predecessors or None,
            sop_instance_uid=self._uid("report"),
            instance_number=1,
            **self._series("verdict", 9001),
        )

    def capture(self, result: SliceResult, number: int) -> Dataset | None:
        if not (found := overlay.read_again(result)):
            return None
        source = self._source(result)
        picture = draw_capture(found, result, self._study, self._model, bool(self._predecessors))
        capture: Dataset = hd.sc.SCImage.from_ref_dataset(
            source,
            np.asarray(picture),
            photometric_interpretation="RGB",
            bits_allocated=8,
            coordinate_system="PATIENT",
            # Slices are turned upright when they are read.
            patient_orientation=("L", "P"),
            sop_instance_uid=self._uid("overlay", number),
            instance_number=number,
            **self._series("overlays", 9002),
        )
        if not overlay.is_sided(found, result):
            capture.PatientOrientation = None
        capture.BodyPartExamined = "CHEST"
        comments = [f"Verdict: {self._study.label}.", NOTICE, *self._corrections()]
        capture.ImageComments = " ".join(comments)
        image, series = _reference(source), Dataset()
        if frames := _frames(result, source):
            image.ReferencedFrameNumber = frames
        series.SeriesInstanceUID = source.SeriesInstanceUID
        series.ReferencedInstanceSequence = [_reference(source)]
        capture.SourceImageSequence, capture.ReferencedSeriesSequence = [image], [series]
        return capture

    def _uid(self, *role: object) -> str:
        return derived_uid(self._seed, *role)

    def _series(self, kind: str, number: int) -> dict[str, Any]:
        corrected = "corrected " * bool(self._predecessors)
        return {
            "series_instance_uid": self._uid(kind),
            "series_number": number,
            "series_description": f"{_MAKER} {corrected}{kind} (research use only)",
            "manufacturer": _MAKER,
            "software_versions": version("covidnets"),
            "specific_character_set": "ISO_IR 192",
        }

    def _corrections(self) -> list[str]:
        return [
            f"This result replaces report {each.SOPInstanceUID} and its overlays."
            for each in self._predecessors
        ]

    def _measurements(self) -> list[hd.sr.Measurement]:
        study, model = self._study, self._model
        figures = [
            *(
                (f"P-{name}", f"Probability of {name}", share, codes.UCUM.NoUnits)
                for name, share in study.probabilities.items()
            ),
            ("OPACITY", "Opaque share of the lung", study.opacity_percent, _PERCENT),
            ("SLICES", "Slices classified", study.classified_slices, _SLICES),
            ("LENGTH", "Length classified", study.length_mm, _MILLIMETRE),
        ]
        algorithm = hd.sr.AlgorithmIdentification(_MAKER, f"{model.id} ({model.engine})")
        return [
            hd.sr.Measurement(_concept(code, meaning), value, unit, algorithm_id=algorithm)
            for code, meaning, value, unit in figures
            if value is not None
        ]

    def _source(self, result: SliceResult) -> Dataset:
        """A source image's UIDs, with derived ones for what an anonymiser spoilt or removed."""
        header, source = result.source.header, Dataset()
        for keyword in header.patient_and_study().keys() - _OPTIONAL:
            setattr(source, keyword, None)
        valid_class = is_uid(header.sop_class_uid)
        source.SOPClassUID = header.sop_class_uid if valid_class else CTImageStorage
        # The slices may differ in these, but a result's objects share one study.
        first = self._study.header
        exam = first.accession_number, first.study_date, first.series_uid or self._scan
        for keyword, text, stand_in in (
            ("StudyInstanceUID", first.study_uid, exam),
            ("SeriesInstanceUID", header.series_uid, self._scan),
            ("SOPInstanceUID", header.sop_uid, _fingerprint(result)),
        ):
            uid = text if is_uid(text) else derived_uid(keyword, self._patient, text or stand_in)
            setattr(source, keyword, uid)
        return source


def _fingerprint(result: SliceResult) -> str:
    header, record = result.source.header, result.record
    image = header.series_uid, header.sop_uid, result.source.frame, header.position
    return ascii((*image, record.status, record.crop, record.lung))


def _predecessors_of(report: Dataset) -> list[Dataset]:
    found = []
    for study in report.get("PredecessorDocumentsSequence", []):
        for series in study.ReferencedSeriesSequence:
            for instance in series.ReferencedSOPSequence:
                found.append(each := Dataset())
                each.StudyInstanceUID = study.StudyInstanceUID
                each.SeriesInstanceUID = series.SeriesInstanceUID
                each.SOPClassUID = instance.ReferencedSOPClassUID
                each.SOPInstanceUID = instance.ReferencedSOPInstanceUID
    return found


def _concept(value: str, meaning: str) -> Code:
    return Code(value[:16], _SCHEME, meaning[:64])


def _reference(source: Dataset) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID = source.SOPClassUID
    item.ReferencedSOPInstanceUID = source.SOPInstanceUID
    return item


def _frames(result: SliceResult, source: Dataset) -> list[int] | None:
    single_frame = source.SOPClassUID in (CTImageStorage, SecondaryCaptureImageStorage)
    return None if single_frame or result.source.frame is None else [result.source.frame]


def _encoded(dataset: Dataset) -> bytes:
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
