"""From the bytes of one file to one slice."""

import gzip
import io

from covidnets.errors import BadInputError
from covidnets.scans.formats import HEAD_BYTES, Format, recognise
from covidnets.scans.guard import guarded
from covidnets.scans.limits import MAX_SLICE_BYTES, check_slice_bytes
from covidnets.scans.pictures import read_picture
from covidnets.scans.slices import Slice

__all__ = ["Slice", "read_slice"]


def read_slice(data: bytes) -> Slice:
    """Decode a picture, DICOM file or single-slice NIfTI file, recognised by its content.

    Raises SkippedError for what is sound but no axial CT slice, and BadInputError for the rest.
    """
    check_slice_bytes(len(data))
    kind = recognise(data[:HEAD_BYTES])
    if kind is Format.GZIP:
        with guarded("gzip file"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_SLICE_BYTES + 1)
        check_slice_bytes(len(data))
        kind = recognise(data[:HEAD_BYTES])
    if kind in (Format.ZIP, Format.GZIP):
        raise BadInputError("the file is an archive: split it first, as the client does")
    # pydicom and nibabel take longer to import than a picture takes to classify.
    with guarded(f"{kind.value} file"):
        if kind is Format.DICOM:
            from covidnets.scans.dicom import read_dicom

            return read_dicom(data)
        if kind is Format.NIFTI:
            from covidnets.scans.nifti import read_nifti

            return read_nifti(data)
        return read_picture(data, kind)
