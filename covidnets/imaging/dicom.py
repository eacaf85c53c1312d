"""Reading one DICOM CT slice."""

import io
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue

from covidnets.errors import BadInputError, SkippedError
from covidnets.imaging import limits
from covidnets.imaging.dicom_file import DicomFile
from covidnets.imaging.dicom_pixels import stored_values
from covidnets.imaging.slices import (
    Plane,
    Slice,
    Values,
    Vector,
    is_hounsfield,
    lung_window,
)

_SCREEN_CAPTURE = "a screen capture, such as a dose report"
_NOT_SLICES = {
    r"LOCALIZER|SCOUT|TOPOGRAM|SURVIEW": "a localizer, not an axial slice",
    r"SCREEN ?SAVE|DOSE[ _]?(INFO|REPORT)|\bPROT\b|_PROT\b": _SCREEN_CAPTURE,
    r"(?<![A-Z])(MIP|MINIP|MAX_IP|MIN_IP|VRT|PROJECTION)": "a projection, not a slice",
}
# What multi-energy scanners measure besides Hounsfield units.
_OTHER_UNITS = ("MGML", "Z_EFF", "ED", "EDW", "PCT")
_AXIAL = np.array([1.0, 0, 0, 0, 1, 0])


class _Attributes:
    """One frame's attributes, whether in its own functional group, the shared one or on top."""

    def __init__(self, file: DicomFile) -> None:
        self._top = file.dataset
        self._groups = [file.group(0), *(self._top.get("SharedFunctionalGroupsSequence") or [])[:1]]

    def get(self, macro: str, keyword: str) -> Any:
        items = (group[macro][0] for group in self._groups if group.get(macro))
        values = (dataset.get(keyword) for dataset in (*items, self._top))
        return next((value for value in values if value is not None and value != ""), None)

    def numbers(self, macro: str, keyword: str, count: int) -> Vector | None:
        value = self.get(macro, keyword)
        if value is None:
            return None
        numbers = np.array(value, np.float64, ndmin=1)
        if numbers.shape != (count,) or not np.isfinite(numbers).all():
            raise BadInputError(f"the DICOM attribute {keyword} is invalid")
        return numbers


def read_dicom(data: bytes) -> Slice:
    file = DicomFile(io.BytesIO(data), _unpack_in_memory)
    limits.check_single(file.frame_count)
    _require_slice(file.dataset.get("ImageType"))
    file.index()
    attributes = _Attributes(file)
    _require_slice(attributes.get("CTImageFrameTypeSequence", "FrameType"))
    plane = _plane(attributes)
    series = str(file.dataset.get("SeriesInstanceUID") or "")[:128]
    return plane.show(lung_window(_hounsfield(file, attributes)), series or None)


def _unpack_in_memory(chunks: Iterator[bytes]) -> IO[bytes]:
    stream = io.BytesIO()
    for chunk in chunks:
        limits.check_slice_bytes(stream.tell() + len(chunk))
        stream.write(chunk)
    stream.seek(0)
    return stream


def _require_slice(image_type: MultiValue[str] | str | None) -> None:
    words = " ".join(image_type) if isinstance(image_type, MultiValue) else str(image_type)
    for pattern, reason in _NOT_SLICES.items():
        if re.search(pattern, words.upper()):
            raise SkippedError(reason)


def _plane(attributes: _Attributes) -> Plane:
    cosines = attributes.numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
    cosines = _AXIAL if cosines is None else cosines
    spacing = attributes.numbers("PixelMeasuresSequence", "PixelSpacing", 2)
    if spacing is None:
        spacing = attributes.numbers("PixelMeasuresSequence", "PixelAspectRatio", 2)
    between_rows, between_columns = (1, 1) if spacing is None else np.abs(spacing)
    origin = attributes.numbers("PlanePositionSequence", "ImagePositionPatient", 3)
    return Plane(cosines[:3] * between_columns, cosines[3:] * between_rows, origin)


def _hounsfield(file: DicomFile, attributes: _Attributes) -> Values:
    macro = "PixelValueTransformationSequence"
    if attributes.get(macro, "RescaleType") in _OTHER_UNITS:
        raise SkippedError("a multi-energy map that is not in Hounsfield units")
    slope = attributes.numbers(macro, "RescaleSlope", 1)
    intercept = attributes.numbers(macro, "RescaleIntercept", 1)
    if slope is not None and not slope[0]:
        raise BadInputError("the DICOM attribute RescaleSlope is invalid")
    stored = stored_values(file)
    padding = _padding(stored, file.dataset)

    def rescale(values: Values) -> Values:
        values = values.astype(np.float32)
        values *= 1 if slope is None else float(slope[0])
        values += 0 if intercept is None else float(intercept[0])
        if padding is not None:
            values[padding] = np.nan
        return values

    hounsfield = rescale(stored)
    is_capture = "Secondary Capture" in uid.UID(str(file.dataset.get("SOPClassUID"))).name
    if file.photometric == "MONOCHROME1":
        # By the standard this only inverts the display, but some writers invert the values too.
        white = (1 << file.dataset.BitsStored) - 1 if stored.dtype.kind == "u" else -1
        readings = [hounsfield, rescale(white - stored.astype(np.float32)), -hounsfield]
        doubt = "the MONOCHROME1 values are ambiguous: they do not match Hounsfield units"
    elif intercept is None or is_capture:
        readings = [hounsfield]
        doubt = "the values are ambiguous: the DICOM file has no rescale to Hounsfield units"
    else:
        return hounsfield
    for reading in readings:
        if is_hounsfield(reading):
            return reading
    raise SkippedError(_SCREEN_CAPTURE) if is_capture else BadInputError(doubt)


def _padding(stored: Values, dataset: Dataset) -> Values | None:
    """The pixels outside the scan circle."""
    ends = []
    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        # Writers mix up the signed and the unsigned VR, so read the bits as the pixels are read.
        element = dataset.get_item(keyword)
        if element is not None and element.value:
            order = "<" if getattr(element, "is_little_endian", True) else ">"
            ends.append(np.frombuffer(element.value, f"{order}{stored.dtype.kind}2")[0])
    if not ends:
        return None
    matches = (stored >= min(ends)) & (stored <= max(ends))
    # Tissue may hold the same value, so only runs that start at the left or right edge count.
    from_left = np.logical_and.accumulate(matches, axis=1)
    from_right = np.logical_and.accumulate(matches[:, ::-1], axis=1)[:, ::-1]
    padding: Values = from_left | from_right
    return padding
