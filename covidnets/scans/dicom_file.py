"""Finding the parts of a DICOM file without holding its frames in memory."""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, BinaryIO, cast

from pydicom import uid
from pydicom.filereader import data_element_generator, read_sequence_item

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans import limits
from covidnets.scans.dicom_elements import Elements
from covidnets.scans.guard import Metered, damaged, read_exactly

MODALITY = 0x00080060
NUMBER_OF_FRAMES = 0x00280008
PER_FRAME_GROUPS = 0x52009230
PIXEL_DATA = 0x7FE00010
ITEM = 0xFFFEE000
SEQUENCE_END = 0xFFFEE0DD
UNDEFINED_LENGTH = 0xFFFFFFFF

Span = tuple[int, int]  # offset and length

_CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
_MODALITIES = {
    "CR": "a radiograph",
    "DX": "a radiograph",
    "MG": "a mammogram",
    "MR": "an MR image",
    "NM": "a nuclear medicine image",
    "PT": "a PET image",
    "US": "an ultrasound image",
    "SR": "a dose report or other structured report",
    "SEG": "a segmentation",
}
_CODESTREAM_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP")
# Nothing that we look at is this long, and pydicom would take seconds to convert a longer value.
_MAX_VALUE_BYTES = 1 << 17
_MAX_SPARE_BYTES = 256
_HEADER_TOO_LARGE = "the DICOM header is damaged, or past the limit on its size"
_MAX_FRAGMENTS = 50 * limits.MAX_FRAMES


class DicomFile:
    """A CT file, read as far as its frame count. Any other DICOM file is skipped.

    `unpack` stores the chunks of a deflated file and returns them as a stream.
    """

    def __init__(self, stream: IO[bytes], unpack: Callable[[Iterator[bytes]], IO[bytes]]) -> None:
        self.stream = stream
        if stream.read(132)[128:] != b"DICM":
            stream.seek(0)
        self.little = True
        self._detect_vr()
        self.meta = self._read_before(0x00030000)
        sop_class = self.meta.text("MediaStorageSOPClassUID")
        if sop_class == uid.MediaStorageDirectoryStorage:
            raise SkippedError("a DICOMDIR index, not an image")
        self.syntax = self.meta.text("TransferSyntaxUID") or uid.ImplicitVRLittleEndian
        if self.syntax == uid.DeflatedExplicitVRLittleEndian:
            self.stream, self.syntax = unpack(_inflate(stream)), uid.ExplicitVRLittleEndian
        self.little = self.syntax != uid.ExplicitVRBigEndian
        self._detect_vr()

        self.start = self.stream.tell()
        self.elements = self._read_before(MODALITY + 1)
        self.sop_class = self.elements.text("SOPClassUID") or sop_class
        self._require_ct()
        self.elements.update(self._read_before(NUMBER_OF_FRAMES + 1))
        self.frame_count = max(1, int(self.elements.text("NumberOfFrames") or 1))
        limits.check_frames(self.frame_count)

        self.end = self.start
        self.shape, self.bits, self.encapsulated = (0, 0), 0, False
        self._groups: list[Span] = []
        self._frames: list[list[Span]] = []

    def index(self) -> None:
        """Read the rest of the header, and note where each frame and its attributes lie."""
        self.elements.update(self._read_before(PER_FRAME_GROUPS))
        self.end = self.stream.tell()
        if self._peek_tag() == PER_FRAME_GROUPS:
            self._groups = list(self._walk_groups())
        if self._peek_tag() != PIXEL_DATA:
            self._read_before(PIXEL_DATA)
        if self._peek_tag() != PIXEL_DATA:
            raise BadInputError("the DICOM file has no pixel data, so it is probably truncated")
        rows, columns = self.elements.word("Rows") or 0, self.elements.word("Columns") or 0
        limits.check_pixels(rows, columns)
        self.shape, self.bits = (rows, columns), self.elements.word("BitsAllocated") or 0
        has_palette = "PALETTE" in self.elements.text("PhotometricInterpretation")
        if has_palette or (self.elements.word("SamplesPerPixel") or 1) > 1:
            raise SkippedError("a colour image, such as a rendering or a dose report")
        length = self._read_length(short=self.implicit)
        self.encapsulated = length == UNDEFINED_LENGTH
        if self.encapsulated:
            self._frames = self._walk_fragments()
            return
        start, size = self.stream.tell(), rows * columns * self.bits // 8
        # With more pixels than the header says, its rows are wrong or it hides further frames.
        if not 0 <= length - size * self.frame_count <= _MAX_SPARE_BYTES:
            raise BadInputError("the DICOM pixel data does not match the size in its header")
        self._frames = [[(start + index * size, size)] for index in range(self.frame_count)]

    def frame_bytes(self, index: int) -> bytes:
        if index >= len(self._frames):
            raise BadInputError("the file is truncated")
        limits.check_slice_bytes(sum(length for _, length in self._frames[index]))
        return b"".join(read_exactly(self.stream, *span) for span in self._frames[index])

    def group_bytes(self, index: int) -> bytes:
        """The encoded item that holds one frame's own attributes, if the file has such items."""
        return read_exactly(self.stream, *self._groups[index]) if self._groups else b""

    def group(self, index: int) -> Elements:
        if not self._groups:
            return Elements()
        self.stream.seek(self._groups[index][0])
        return self._read_item()

    def pack(self, tag: int, length: int, vr: bytes = b"") -> bytes:
        """Encode the start of a long element, or without `vr` of an item, as this file does."""
        vr = vr + b"\0\0" if vr and not self.implicit else b""
        return struct.pack(f"{self._order}HH{len(vr)}sI", tag >> 16, tag & 0xFFFF, vr, length)

    @property
    def _order(self) -> str:
        return "<" if self.little else ">"

    def _require_ct(self) -> None:
        if self._peek_tag() is None:
            raise BadInputError("the file is truncated")
        modality, sop_class = self.elements.text("Modality").upper(), self.sop_class
        if not modality and not sop_class:
            raise damaged("DICOM file")
        if modality in _MODALITIES:
            raise SkippedError(f"{_MODALITIES[modality]}, not a CT slice")
        if modality != "CT" and (modality or sop_class not in _CT_CLASSES):
            raise SkippedError("a DICOM file of another modality than CT")
        name = "" if sop_class in _CT_CLASSES else uid.UID(sop_class).name
        if name.endswith("Storage") and "Image" not in name:
            raise SkippedError("a DICOM report or raw data, not an image")

    def _detect_vr(self) -> None:
        """Some files misstate whether their VRs are explicit, so look at the next element."""
        data = self.stream.read(6)
        self.stream.seek(-len(data), 1)
        self.implicit = not (data[4:].isalpha() and data[4:].isupper())

    @contextmanager
    def _metered(self) -> Iterator[BinaryIO]:
        meter = Metered(
            self.stream, limits.MAX_HEADER_BYTES, limits.MAX_HEADER_READS, _HEADER_TOO_LARGE
        )
        try:
            yield cast(BinaryIO, meter)
        finally:
            meter.check()  # pydicom replaces some of the exceptions that pass through it.

    def _read_before(self, stop: int) -> Elements:
        start = self.stream.tell()
        with self._metered() as stream:
            found = data_element_generator(
                stream,
                self.implicit,
                self.little,
                stop_when=lambda tag, _vr, _length: int(tag) >= stop,
                defer_size=_MAX_VALUE_BYTES,
            )
            elements = Elements.of(found)
        if self.stream.tell() - start > limits.MAX_HEADER_BYTES:
            raise BadInputError(_HEADER_TOO_LARGE)
        return elements

    def _read_item(self) -> Elements:
        with self._metered() as stream:
            item = read_sequence_item(stream, self.implicit, self.little, "latin_1")
        return Elements.of(item.values() if item else ())

    def _peek_tag(self) -> int | None:
        data = self.stream.read(4)
        self.stream.seek(-len(data), 1)
        if len(data) < 4:
            return None
        group, element = struct.unpack(f"{self._order}HH", data)
        return int(group << 16 | element)

    def _read_length(self, short: bool = True) -> int:
        data = read_exactly(self.stream, self.stream.tell(), 8 if short else 12)
        return int.from_bytes(data[-4:], "little" if self.little else "big")

    def _walk_groups(self) -> Iterator[Span]:
        """Parsed all at once, the items of 3,000 frames would fill hundreds of megabytes."""
        length = self._read_length(short=self.implicit)
        for _ in range(self.frame_count):
            start = self.stream.tell()
            if self._peek_tag() != ITEM:
                raise damaged("list of DICOM frames")
            if (size := self._read_length()) == UNDEFINED_LENGTH:
                self.stream.seek(start)
                self._read_item()
            else:
                self.stream.seek(size, 1)
            if self.stream.tell() - start > _MAX_VALUE_BYTES:
                raise damaged("list of DICOM frames")
            yield start, self.stream.tell() - start
        if self._peek_tag() == ITEM:
            raise damaged("list of DICOM frames")
        if length == UNDEFINED_LENGTH:
            self._read_length()

    def _walk_fragments(self) -> list[list[Span]]:
        """Offset tables are optional and often wrong, so find frames by how codestreams start."""
        self.stream.seek(self._read_length(), 1)
        fragments: list[Span] = []
        frames: list[list[Span]] = []
        while self._peek_tag() == ITEM:
            if len(fragments) >= min(_MAX_FRAGMENTS, self.frame_count * limits.MAX_FRAMES):
                raise damaged("DICOM pixel data")
            head = self.stream.read(16)
            start, length = self.stream.tell() - len(head) + 8, int.from_bytes(head[4:8], "little")
            fragments.append((start, length))
            is_first = self.syntax == uid.RLELossless or head[8:].startswith(_CODESTREAM_STARTS)
            if is_first or not frames:
                frames.append([])
            frames[-1].append((start, length))
            self.stream.seek(start + length)
        complete = self._peek_tag() == SEQUENCE_END
        if complete and len(fragments) == self.frame_count:
            return [[fragment] for fragment in fragments]
        if complete and len(frames) != self.frame_count:
            raise damaged("DICOM pixel data")
        return frames


def _inflate(stream: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof:
        packed = inflater.unconsumed_tail or stream.read(1 << 16)
        chunk = inflater.decompress(packed, limits.MIB)
        if not packed and not chunk:
            raise BadInputError("the file is truncated")
        yield chunk
