"""Decoding the pixel data of one DICOM frame."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from pydicom import uid

from covidnets.errors import BadInputError
from covidnets.scans.dicom_file import DicomFile
from covidnets.scans.guard import damaged
from covidnets.scans.slices import Values

_END_OF_IMAGE = b"\xff\xd9"
# Baseline, extended, lossless and JPEG-LS. DICOM has retired the progressive kinds.
_START_OF_FRAME = (0xC0, 0xC1, 0xC3, 0xF7)
_MAX_MARKERS = 1000


def stored_words(file: DicomFile) -> Values:
    shape = file.shape
    if file.bits not in (8, 16, 32):
        raise BadInputError("the DICOM pixels are not 8, 16 or 32 bits wide")
    word = np.dtype(f"{'i' if file.elements.word('PixelRepresentation') else 'u'}{file.bits // 8}")
    frame = file.frame_bytes(0)
    if file.encapsulated:
        values = _decompress(frame, file.syntax, shape, word)
    else:
        values = np.frombuffer(frame, word.newbyteorder("<" if file.little else ">"))
    return values.reshape(shape).astype(word, copy=False)


def _decompress(frame: bytes, syntax: str, shape: tuple[int, int], word: np.dtype[Any]) -> Values:
    import imagecodecs

    if syntax == uid.RLELossless:
        room = shape[0] * shape[1] * word.itemsize
        return np.frombuffer(imagecodecs.dicomrle_decode(frame, word, out=room), word)
    # Decoders trust the size in the codestream, and fill in whatever is missing at its end.
    decode: Callable[[bytes], Values]
    if syntax in uid.JPEG2000TransferSyntaxes:
        declared, decode = _jpeg2000_shape(frame), imagecodecs.jpeg2k_decode
    elif syntax in uid.JPEGLSTransferSyntaxes:
        declared, decode = _jpeg_shape(frame), imagecodecs.jpegls_decode
    elif syntax in uid.JPEGTransferSyntaxes:
        declared, decode = _jpeg_shape(frame), imagecodecs.jpeg8_decode
    else:
        raise BadInputError("the DICOM compression is not RLE, JPEG, JPEG-LS or JPEG 2000")
    if declared != (*shape, 1) or _END_OF_IMAGE not in frame[-16:]:
        raise damaged("DICOM pixel data")
    return np.asarray(decode(frame))


def _jpeg_shape(frame: bytes) -> tuple[int, ...]:
    at = 2
    for _ in range(_MAX_MARKERS):
        prefix, marker, length = struct.unpack_from(">BBH", frame, at)
        if prefix != 0xFF:
            break
        if marker in _START_OF_FRAME:
            return struct.unpack_from(">HHB", frame, at + 5)
        at += 1 if marker == 0xFF else 2 + length
    raise damaged("DICOM pixel data")


def _jpeg2000_shape(frame: bytes) -> tuple[int, ...]:
    fields = struct.unpack_from(">8IH", frame, frame.index(b"\xff\x4f\xff\x51") + 8)
    right, bottom, left, top, *_, components = fields
    return bottom - top, right - left, components
