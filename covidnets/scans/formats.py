"""Telling file formats apart by their first bytes."""

import re
from enum import Enum

HEAD_BYTES = 540
# A frame is sent as a MessagePack pair, of this name and its fields.
FRAME_NAME = "covidnets frame 1"


class Format(Enum):
    FRAME = "encoded slice"
    DICOM = "DICOM file"
    NIFTI = "NIfTI file"
    NRRD = "NRRD file"
    METAIMAGE = "MetaImage file"
    PNG = "PNG file"
    JPEG = "JPEG file"
    TIFF = "TIFF file"
    BMP = "BMP file"
    WEBP = "WebP file"
    GZIP = "gzip file"
    ZIP = "zip file"


VOLUMES = (Format.NIFTI, Format.NRRD, Format.METAIMAGE)
UNKNOWN = "not a DICOM, NIfTI, NRRD, MetaImage, PNG, JPEG, TIFF, BMP or WebP file"

# DICOM comes early, because its preamble may hold a TIFF header.
_PATTERNS = {
    Format.FRAME: rb"\x92\xb1" + FRAME_NAME.encode(),
    # Without a preamble, files start with an element of group 0, 2 or 8, in either byte order.
    Format.DICOM: rb"(?:.{128})?DICM|\0\0\0\0\x04\0\0\0.{4}\0\0"
    rb"|(?:[\x02\x08]\0[\0-\x60]\0|\0[\x02\x08]\0[\0-\x60])(?:[A-Z]{2}|.\0\0\0|\0\0\0.)",
    # The last two are the sizes of an Analyze header, which NIfTI extends.
    Format.NIFTI: rb".{344}n[+i]1\0|.{4}n[+i]2\0|\x5c\x01\0\0|\0\0\x01\x5c",
    Format.NRRD: rb"NRRD000",
    Format.METAIMAGE: rb"(?:\xef\xbb\xbf)?(?:[^\n\0]*\n){0,9}? *(?:NDims|ObjectType) *=",
    Format.PNG: rb"\x89PNG",
    Format.JPEG: rb"\xff\xd8\xff",
    Format.TIFF: rb"II[*+]\0|MM\0[*+]",
    Format.BMP: rb"BM.{12}[\x0c-\x7c]\0\0\0",
    Format.WEBP: rb"RIFF.{4}WEBP",
    Format.GZIP: rb"\x1f\x8b\x08",
    Format.ZIP: rb"PK(?:\x03\x04|\x05\x06)",
}
_SIGNATURES = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in _PATTERNS.items()}


def recognise(head: bytes) -> Format | None:
    """The format of a file that starts with `head`."""
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(head)), None)
