"""How much one input may ask of us. Every limit lies well above what real studies need."""

from covidnets.errors import BadInputError

MIB = 1 << 20
GIB = 1 << 30

MAX_SLICE_BYTES = 64 * MIB
MAX_PIXELS = 4096 * 4096
MAX_JPEG_SCANS = 200

MAX_FRAMES = 10_000
MAX_VOLUME_BYTES = 8 * GIB

# A DICOM header costs time by the element, whatever its size.
MAX_HEADER_BYTES = 16 * MIB
MAX_HEADER_READS = 60_000
MAX_TEXT_HEADER_BYTES = 1 * MIB

MAX_ARCHIVE_FILES = 50_000
MAX_ARCHIVE_INDEX_BYTES = 8 * MIB
MAX_ARCHIVE_BYTES = 64 * GIB
MAX_ARCHIVE_DEPTH = 2
# Scans shrink about threefold. Archives that unpack to little may shrink as much as they like.
MAX_ARCHIVE_RATIO = 200
SMALL_ARCHIVE_BYTES = 1 * GIB


def check_slice_bytes(size: int) -> None:
    if size > MAX_SLICE_BYTES:
        raise BadInputError(f"larger than the limit of {MAX_SLICE_BYTES // MIB} MiB for one slice")


def check_pixels(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise BadInputError("the image has no pixels")
    if height * width > MAX_PIXELS:
        raise BadInputError(f"more than the limit of {MAX_PIXELS:,} pixels in one slice")


def check_frames(count: int) -> None:
    if count > MAX_FRAMES:
        raise BadInputError(f"more than the limit of {MAX_FRAMES:,} slices in one file")


def check_volume_bytes(size: int) -> None:
    if size > MAX_VOLUME_BYTES:
        raise BadInputError(f"larger than the limit of {MAX_VOLUME_BYTES // GIB} GiB for one file")
