"""Reading one DICOM CT slice."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from pydicom import uid

from covidnets.errors import BadInputError, SkippedError
from covidnets.imaging.canvas import Grey
from covidnets.scans import limits
from covidnets.scans.dicom_elements import Elements
from covidnets.scans.dicom_file import DicomFile
from covidnets.scans.dicom_pixels import stored_words
from covidnets.scans.slices import Plane, Slice, Values, Vector, is_hounsfield, lung_window

_SCREEN_CAPTURE = "a screen capture, such as a dose report"
_NOT_SLICES = {
    r"LOCALIZER|SCOUT|TOPOGRAM|SURVIEW": "a localizer, not an axial slice",
    r"SCREEN ?SAVE|DOSE[ _]?(INFO|REPORT)|\bPROT\b|_PROT\b": _SCREEN_CAPTURE,
    r"(?<![A-Z])(MIP|MINIP|MAX_IP|MIN_IP|VRT|PROJECTION)": "a projection, not a slice",
}
# What multi-energy scanners measure besides Hounsfield units.
_OTHER_UNITS = ("MGML", "Z_EFF", "ED", "EDW", "PCT")
_AXIAL = np.array([1.0, 0, 0, 0, 1, 0])
_AIR = lung_window(np.array([-np.inf]))[0]
_RESCALE = "PixelValueTransformationSequence"


class _Frame:
    """One frame's attributes, whether in its own functional group, the shared one or on top."""

    def __init__(self, file: DicomFile) -> None:
        self._top = file.elements
        groups = file.group(0), self._top.item("SharedFunctionalGroupsSequence")
        self._groups = [group for group in groups if group]

    def text(self, macro: str, keyword: str) -> str:
        return self._holder(macro, keyword).text(keyword)

    def numbers(self, macro: str, keyword: str, count: int) -> Vector | None:
        return self._holder(macro, keyword).numbers(keyword, count)

    def _holder(self, macro: str, keyword: str) -> Elements:
        items = (group.item(macro) for group in self._groups)
        return next((item for item in items if item.raw(keyword)), self._top)


@dataclass(frozen=True)
class _Scale:
    """How words of pixel data become Hounsfield units."""

    unused_bits: int  # These upper bits may hold an overlay, or lack the sign.
    slope: float
    intercept: float

    def stored(self, words: Values) -> Values:
        if words.dtype.kind == "u":
            return words & (np.iinfo(words.dtype).max >> self.unused_bits)
        return (words << self.unused_bits) >> self.unused_bits if self.unused_bits else words

    def hounsfield(self, words: Values) -> Values:
        return self.stored(words) * self.slope + self.intercept


def read_dicom(data: bytes) -> Slice:
    file = DicomFile(io.BytesIO(data), _unpack_in_memory)
    limits.check_single(file.frame_count)
    _require_slice(file.elements.text("ImageType"))
    file.index()
    frame = _Frame(file)
    _require_slice(frame.text("CTImageFrameTypeSequence", "FrameType"))
    if frame.text(_RESCALE, "RescaleType") in _OTHER_UNITS:
        raise SkippedError("a multi-energy map that is not in Hounsfield units")
    plane = _plane(frame)
    words = stored_words(file)
    scale = _scale(words, file, frame)
    grey = lung_window(scale.stored(words), scale.slope, scale.intercept)
    _clear_padding(grey, words, scale, file.elements)
    study, series = (
        file.elements.text(keyword)[:128] or None
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID")
    )
    return plane.show(grey, series, study)


def _unpack_in_memory(chunks: Iterator[bytes]) -> IO[bytes]:
    stream = io.BytesIO()
    for chunk in chunks:
        limits.check_slice_bytes(stream.tell() + len(chunk))
        stream.write(chunk)
    stream.seek(0)
    return stream


def _require_slice(image_type: str) -> None:
    for pattern, reason in _NOT_SLICES.items():
        if image_type and re.search(pattern, image_type.upper()):
            raise SkippedError(reason)


def _plane(frame: _Frame) -> Plane:
    cosines = frame.numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
    cosines = _AXIAL if cosines is None else cosines
    spacing = frame.numbers("PixelMeasuresSequence", "PixelSpacing", 2)
    if spacing is None:
        spacing = frame.numbers("PixelMeasuresSequence", "PixelAspectRatio", 2)
    between_rows, between_columns = (1, 1) if spacing is None else np.abs(spacing)
    origin = frame.numbers("PlanePositionSequence", "ImagePositionPatient", 3)
    return Plane(cosines[:3] * between_columns, cosines[3:] * between_rows, origin)


def _scale(words: Values, file: DicomFile, frame: _Frame) -> _Scale:
    slope = frame.numbers(_RESCALE, "RescaleSlope", 1)
    intercept = frame.numbers(_RESCALE, "RescaleIntercept", 1)
    bits = min(file.elements.word("BitsStored") or file.bits, file.bits)
    scale = _Scale(
        file.bits - bits,
        1.0 if slope is None else float(slope[0]),
        0.0 if intercept is None else float(intercept[0]),
    )
    if not scale.slope:
        raise BadInputError("the DICOM attribute RescaleSlope is invalid")

    readings = [scale]
    is_capture = file.sop_class.startswith(uid.SecondaryCaptureImageStorage)
    if file.elements.text("PhotometricInterpretation") == "MONOCHROME1":
        # By the standard this only inverts the display, but some writers invert the values too.
        white = (1 << bits) - 1 if words.dtype.kind == "u" else -1
        for offset in (white * scale.slope + scale.intercept, -scale.intercept):
            readings.append(replace(scale, slope=-scale.slope, intercept=offset))
        doubt = "the MONOCHROME1 values are ambiguous: they do not match Hounsfield units"
    elif intercept is None or is_capture:
        doubt = "the values are ambiguous: the DICOM file has no rescale to Hounsfield units"
    else:
        return scale
    for reading in readings:
        if is_hounsfield(reading.hounsfield(words[::2, ::2])):
            return reading
    raise SkippedError(_SCREEN_CAPTURE) if is_capture else BadInputError(doubt)


def _clear_padding(grey: Grey, words: Values, scale: _Scale, elements: Elements) -> None:
    """Turn the pixels outside the scan circle into air."""
    # Writers mix up the signed and the unsigned VR, so read the bits as the pixels are read.
    keywords = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    values = (elements.word(keyword, signed=words.dtype.kind == "i") for keyword in keywords)
    ends = [value for value in values if value is not None]
    if not ends or (lung_window(np.array(ends), scale.slope, scale.intercept) == _AIR).all():
        return
    stored = scale.stored(words)
    matches = (stored >= min(ends)) & (stored <= max(ends))
    # Tissue may hold the same value, so only runs that start at the left or right edge count.
    for side in (np.s_[:, :], np.s_[:, ::-1]):
        grey[side][np.logical_and.accumulate(matches[side], axis=1)] = _AIR
