"""Telling file formats apart by their first bytes."""

import re
from enum import Enum

from covidnets.errors import BadInputError, SkippedError

HEAD_BYTES = 540


class Format(Enum):
    DICOM = "DICOM"
    NIFTI = "NIfTI"
    PNG = "PNG"
    JPEG = "JPEG"
    TIFF = "TIFF"
    BMP = "BMP"
    WEBP = "WebP"
    GZIP = "gzip"
    ZIP = "zip"


# DICOM comes first, because its preamble may hold a TIFF header.
_SIGNATURES = {
    # Old files lack the preamble, and start with an element of group 2 or 8.
    Format.DICOM: rb".{128}DICM|[\x02\x08]\0[\0-\x18]\0(?:[A-Z]{2}|[\0-\x7f]\0\0\0)",
    Format.NIFTI: rb".{344}n\+1\0|.{4}n\+2\0",
    Format.PNG: rb"\x89PNG",
    Format.JPEG: rb"\xff\xd8\xff",
    Format.TIFF: rb"II[*+]\0|MM\0[*+]",
    Format.BMP: rb"BM.{12}[\x0c-\x7c]\0\0\0",
    Format.WEBP: rb"RIFF.{4}WEBP",
    Format.GZIP: rb"\x1f\x8b\x08",
    Format.ZIP: rb"PK(?:\x03\x04|\x05\x06)",
}


def recognise(head: bytes) -> Format:
    """Name the format of a file that starts with `head`."""
    if not head:
        raise BadInputError("the file is empty")
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    raise SkippedError("not a DICOM, NIfTI, PNG, JPEG, TIFF, BMP or WebP file")
