"""Whose a slice is, and of which exam, from its header and where it lies."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from covidnets.errors import BadInputError
from covidnets.scans.header import Header
from covidnets.scans.sources import Source


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def absolute(path: str) -> str:
    """Without a look at the disk: the path may lead into an archive."""
    return os.path.abspath(path)  # noqa: PTH100


def shared_parts(paths: Iterable[str]) -> tuple[str, ...]:
    """The folders that all the paths begin with, even if only some are absolute."""
    return tuple(os.path.commonprefix([Path(path).parts for path in paths]))  # noqa: RUF071


def place_of(source: Source) -> str:
    return source.volume or source.folder


def is_dicom(source: Source) -> bool:
    """Whether it says whose it is. A file that breaks off within its header does not."""
    header = source.header
    if isinstance(source.refusal, BadInputError) and header.position is None:
        return bool(header.series_uid)
    return bool(header.study_uid or header.series_uid or header.patient_id or header.modality)


def patient_of(header: Header) -> tuple[str, ...]:
    """Anonymisers give many patients one ID, or one name, so all must agree."""
    return header.patient_id, header.patient_name.casefold().rstrip("^= "), header.birth_date


def exam_of(source: Source) -> str:
    """The id of a slice's exam, by the best that its header offers."""
    if not is_dicom(source):
        return digest(absolute(place_of(source)))
    header = source.header
    patient = patient_of(header)
    return digest(
        patient,
        header.study_uid
        or header.accession_number
        or (header.patient_id and header.study_date and (header.study_date, header.study_time))
        or header.series_uid
        or (absolute(source.folder), any(patient) or header.geometry),
    )


def number_of(header: Header) -> tuple[int | None, float | None]:
    """What tells the slices of a scan apart. Their own UIDs may all be the same."""
    return header.instance_number, header.position
