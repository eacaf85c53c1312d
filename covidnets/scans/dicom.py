"""Splitting DICOM files into frames, without decoding them."""

import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from msgspec.structs import replace
from pydicom import uid
from pydicom.datadict import keyword_dict

from covidnets.errors import BadInputError, RefusedError
from covidnets.scans import dicom_kinds, header, limits
from covidnets.scans.codestreams import without_metadata
from covidnets.scans.dicom_attributes import Attributes
from covidnets.scans.dicom_file import (
    PER_FRAME_GROUPS,
    PIXEL_DATA,
    UNDEFINED_LENGTH,
    Cursor,
    Span,
    compressed_frames,
    native_frames,
)
from covidnets.scans.frames import Frame
from covidnets.scans.guard import as_refusal, damaged, guarded
from covidnets.scans.slices import Plane, centre_height
from covidnets.scans.streams import (
    File,
    OpenFiles,
    Part,
    open_seekable,
    read_exactly,
    read_whole,
)
from covidnets.scans.values import Scale

# Enhanced files keep these attributes in functional groups, for each frame or shared by all.
_MACROS = (
    *("PixelMeasuresSequence", "PlanePositionSequence", "PlaneOrientationSequence"),
    *("PixelValueTransformationSequence", "RealWorldValueMappingSequence", "FrameContentSequence"),
    *("CTImageFrameTypeSequence", "CTReconstructionSequence", "CardiacSynchronizationSequence"),
    *("RespiratorySynchronizationSequence", "MultienergyCTCharacteristicsSequence"),
)
_PHASES = (
    *("TemporalPositionIndex", "NominalPercentageOfCardiacPhase"),
    *("NominalPercentageOfRespiratoryPhase", "MonoenergeticEnergyEquivalent"),
)
_PADDING = ("PixelPaddingValue", "PixelPaddingRangeLimit")
_WANTED = [
    keyword_dict[keyword]
    for keyword in (
        *(*header.TEXTS.values(), *header.INTEGERS.values(), *dicom_kinds.KEYWORDS),
        *(*_MACROS, *_PHASES, *_PADDING, "SharedFunctionalGroupsSequence", "NumberOfFrames"),
        *("MediaStorageSOPClassUID", "TransferSyntaxUID", "RescaleSlope", "RescaleIntercept"),
        *("Rows", "Columns", "BitsAllocated", "BitsStored", "PixelRepresentation"),
        *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "PixelAspectRatio"),
        "SliceThickness",
    )
]
_SYNTAXES = (
    *(*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes),
    *(*uid.RLETransferSyntaxes, *uid.UncompressedTransferSyntaxes, ""),
)


def split_dicom(file: File, files: OpenFiles) -> list[Part]:
    attributes = Attributes()
    try:
        with guarded("DICOM file"), file.open(files) as stream:
            head = stream.read(132)
            stream.seek(132 if head[128:] == b"DICM" else 4 if head[:4] == b"DICM" else 0)
            Cursor(stream, _WANTED).read_before(0x00030000, attributes)
            if attributes.text("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
                return _split(file, stream, attributes)
            file = file.unpacked(partial(zlib.decompressobj, -zlib.MAX_WBITS), stream.tell())
            with file.open(files) as inflated:
                return _split(file, inflated, attributes)
    except RefusedError as refusal:
        # What was read before the damage still tells whose slice is missing.
        with guarded("DICOM file"):
            return [Part(as_refusal(refusal), _header(attributes))]


def _split(file: File, stream: IO[bytes], top: Attributes) -> list[Part]:
    if file.packed:  # pydicom steps back a few bytes, for which a zip member would start anew.
        stream = io.BufferedReader(stream, 1 << 15)  # type: ignore[type-var]
    cursor = Cursor(stream, _WANTED)
    cursor.read_before(PER_FRAME_GROUPS, top)
    modality = top.text("Modality").upper()
    sop_class = top.text("SOPClassUID") or top.text("MediaStorageSOPClassUID")
    if modality or cursor.tag or sop_class == uid.MediaStorageDirectoryStorage:
        dicom_kinds.require_ct(modality, sop_class)
    count = max(1, int(*top.numbers("NumberOfFrames", 1, required=True)))
    file.check_count(count)

    shared = _with_group(_with_group(top, top), top.item("SharedFunctionalGroupsSequence"))
    if cursor.tag == PER_FRAME_GROUPS:
        groups = zip(range(count + 1), cursor.items(), strict=False)
        frames = [_describe(_with_group(shared, group), cursor) for _, group in groups]
        if len(frames) != count:
            raise damaged("list of DICOM frames")
    else:
        frames = [_describe(shared, cursor)] * count
    if cursor.tag != PIXEL_DATA:
        cursor.read_before(PIXEL_DATA, top)
    if cursor.tag != PIXEL_DATA and any(isinstance(frame, Frame) for frame, _ in frames):
        raise BadInputError("the DICOM file has no pixel data, so it is probably truncated")
    if cursor.length == UNDEFINED_LENGTH and top.text("TransferSyntaxUID") not in _SYNTAXES:
        raise BadInputError("the DICOM compression is not RLE, JPEG, JPEG-LS or JPEG 2000")

    pixels = _PixelData(file, (cursor.value_offset, cursor.length), count)
    return [
        Part(partial(pixels.read, frame, index) if isinstance(frame, Frame) else frame, found)
        for index, (frame, found) in enumerate(frames)
    ]


def _with_group(attributes: Attributes, group: Attributes) -> Attributes:
    merged = Attributes(attributes)
    for macro in _MACROS:
        if keyword_dict[macro] in group:
            merged.update(group.item(macro))
    return merged


def _describe(attributes: Attributes, cursor: Cursor) -> tuple[Frame | RefusedError, header.Header]:
    try:
        dicom_kinds.require_slice(attributes)
        frame = _frame(attributes, cursor.is_little)
    except RefusedError as refusal:
        return as_refusal(refusal), _header(attributes)
    return frame, _header(attributes, frame.plane)


def _frame(attributes: Attributes, is_little: bool) -> Frame:
    shape = attributes.integer("Rows") or 0, attributes.integer("Columns") or 0
    bits, is_signed = attributes.integer("BitsAllocated"), attributes.integer("PixelRepresentation")
    if bits not in (8, 16, 32):
        raise BadInputError("the DICOM pixels are truncated, or not 8, 16 or 32 bits wide")
    # Writers mix up the signed and the unsigned VR, so read the bits as the pixels are read.
    sign = 0x8000 if is_signed else 0
    ends = (attributes.integer(keyword) for keyword in _PADDING)
    padding = [(end + sign) % 0x10000 - sign for end in ends if end is not None]
    (slope,) = attributes.numbers("RescaleSlope", 1, required=True) or (1.0,)
    (intercept,) = attributes.numbers("RescaleIntercept", 1, required=True) or (0.0,)
    used = attributes.integer("BitsStored") or bits
    scale = Scale(
        slope,
        intercept,
        bits - used if 0 < used < bits else 0,
        (min(padding), max(padding)) if padding else None,
    )
    return Frame(
        shape,
        f"{'|' if bits == 8 else '><'[is_little]}{'i' if is_signed else 'u'}{bits // 8}",
        _plane(attributes, shape),
        scale,
        is_capture=attributes.text("SOPClassUID").startswith(uid.SecondaryCaptureImageStorage),
    )


def _plane(attributes: Attributes, shape: tuple[int, int]) -> Plane:
    cosines = attributes.numbers("ImageOrientationPatient", 6, required=True)
    x, y, z, u, v, w = cosines or (1, 0, 0, 0, 1, 0)
    spacing = attributes.numbers("PixelSpacing", 2) or 2 * attributes.numbers(
        "PixelSpacing", 1, True
    )
    to_scale = bool(spacing) and all(spacing)
    proportions = spacing if to_scale else attributes.numbers("PixelAspectRatio", 2)
    tall, wide = map(abs, proportions if proportions and all(proportions) else (1, 1))
    across, down = (x * wide, y * wide, z * wide), (u * tall, v * tall, w * tall)
    origin = attributes.numbers("ImagePositionPatient", 3)
    position = centre_height(origin[2], across, down, shape) if origin else None
    (thickness,) = attributes.numbers("SliceThickness", 1) or (None,)
    return Plane(across, down, position, thickness, to_scale, sided=bool(cosines))


def _header(attributes: Attributes, plane: Plane | None = None) -> header.Header:
    fields: dict[str, Any] = {name: attributes.text(key) for name, key in header.TEXTS.items()}
    fields |= {name: attributes.integer(key) for name, key in header.INTEGERS.items()}
    if (acquisition := attributes.integer("FrameAcquisitionNumber")) is not None:
        fields["acquisition_number"] = acquisition
    phase = (attributes.text("StackID"), *map(attributes.integer, _PHASES))
    fields["phase"] = " ".join(str(each or "") for each in phase).rstrip()
    if plane:
        size = attributes.integer("Rows"), attributes.integer("Columns")
        steps = (f"{step + 1e-6:.3f}" for step in (*plane.across, *plane.down))
        # A tilted gantry moves slices from front to back, but never sideways.
        side = (f"{x + 1e-6:.0f}" for x in attributes.numbers("ImagePositionPatient", 3)[:1])
        fields["geometry"] = " ".join([*map(str, size), *steps, *side])
        fields["position"], fields["thickness"] = plane.position, plane.thickness
    return header.Header(**fields)


@dataclass(frozen=True, slots=True)
class _PixelData:
    file: File
    span: Span
    count: int

    def read(self, frame: Frame, index: int, files: OpenFiles) -> Frame:
        if self.count > 1:
            pixels = files.keep(self.file, partial(self._open, frame))(index)
        elif self.file.packed:  # Its checksum lies at its end.
            pixels = self._reader(io.BytesIO(read_whole(self.file, files)), frame)(index)
        else:
            limits.check_slice_bytes(self.file.size)
            with self.file.open(files) as stream:
                pixels = self._reader(stream, frame)(index)
        if self.span[1] != UNDEFINED_LENGTH:
            return replace(frame, pixels=pixels)
        return replace(frame, is_compressed=True, pixels=without_metadata(pixels))

    @contextmanager
    def _open(self, frame: Frame, file: File, files: OpenFiles) -> Iterator[Callable[[int], bytes]]:
        with open_seekable(file, files) as stream:
            yield self._reader(stream, frame)

    def _reader(self, stream: IO[bytes], frame: Frame) -> Callable[[int], bytes]:
        if self.span[1] == UNDEFINED_LENGTH:
            frames = compressed_frames(stream, self.span[0], self.count)
        else:
            size = frame.shape[0] * frame.shape[1] * int(frame.dtype[2])
            frames = native_frames(stream, self.span, size, self.count)

        def read(index: int) -> bytes:
            if index >= len(frames):
                raise BadInputError("the file is truncated")
            limits.check_slice_bytes(sum(length for _, length in frames[index]))
            return b"".join(read_exactly(stream, *span) for span in frames[index])

        return read
