"""Whose slice a source is, and where it belongs. None of this leaves the client."""

from dataclasses import dataclass

# The DICOM attributes behind a header's fields.
PATIENT_AND_STUDY = {
    "patient_id": "PatientID",
    "issuer": "IssuerOfPatientID",
    "patient_name": "PatientName",
    "birth_date": "PatientBirthDate",
    "sex": "PatientSex",
    "accession_number": "AccessionNumber",
    "study_uid": "StudyInstanceUID",
    "study_id": "StudyID",
    "study_date": "StudyDate",
    "study_time": "StudyTime",
    "study_description": "StudyDescription",
    "referring_physician": "ReferringPhysicianName",
}
TEXTS = PATIENT_AND_STUDY | {
    "series_uid": "SeriesInstanceUID",
    "series_description": "SeriesDescription",
    "frame_of_reference_uid": "FrameOfReferenceUID",
    "sop_class_uid": "SOPClassUID",
    "sop_uid": "SOPInstanceUID",
    "modality": "Modality",
    "image_type": "ImageType",
    "kernel": "ConvolutionKernel",
    "acquisition_time": "AcquisitionTime",
}
INTEGERS = {
    "series_number": "SeriesNumber",
    "acquisition_number": "AcquisitionNumber",
    "instance_number": "InstanceNumber",
    "image_count": "ImagesInAcquisition",
}


# Without a repr, so that no log or traceback shows a patient.
@dataclass(frozen=True, slots=True, repr=False)
class Header:
    """Text is as the file has it, valid or not. What a file lacks is empty or None."""

    patient_id: str = ""
    issuer: str = ""
    patient_name: str = ""
    birth_date: str = ""
    sex: str = ""

    accession_number: str = ""
    study_uid: str = ""
    study_id: str = ""
    study_date: str = ""
    study_time: str = ""
    study_description: str = ""
    referring_physician: str = ""

    series_uid: str = ""
    series_number: int | None = None
    series_description: str = ""
    frame_of_reference_uid: str = ""
    modality: str = ""
    image_type: str = ""  # values with backslashes between them
    kernel: str = ""
    geometry: str = ""  # the size, spacing and placing of the pixels, which one pass keeps

    # Step-and-shoot scanners change these two along one pass. Only with repeated positions do
    # they mean another pass.
    acquisition_number: int | None = None
    acquisition_time: str = ""
    # Slices that differ in this were never one pass: a stack, time point, phase or energy.
    phase: str = ""
    image_count: int | None = None  # as declared for the acquisition, which may be several series

    sop_class_uid: str = ""
    sop_uid: str = ""
    instance_number: int | None = None
    thickness: float | None = None  # mm
    position: float | None = None  # mm towards the head, as in `Slice`

    def patient_and_study(self) -> dict[str, str]:
        """By DICOM keyword, what a derived object copies from its source."""
        return {keyword: getattr(self, name) for name, keyword in PATIENT_AND_STUDY.items()}


NO_HEADER = Header()
