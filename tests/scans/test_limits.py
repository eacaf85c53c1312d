"""Small files that ask for a lot are refused by name, in a process that could not give it."""

import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import nibabel
import numpy as np
import pytest
import tifffile
from pydicom import uid

from covidnets.scans import limits
from tests import samples as scans

HU = scans.small_chest()
HEADROOM = 200 * limits.MIB

CAPPED = f"""
import json, pathlib, resource, sys
import imagecodecs, nibabel, psutil, pydicom
from covidnets.scans.sources import find_sources
from covidnets.errors import BadInputError
from covidnets.scans.reading import read_slice

cap = psutil.Process().memory_info().vms + {HEADROOM}
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

def first_cause(error):
    return first_cause(error.__context__) if error.__context__ else error

def reason(read):
    try:
        read_slice(read())
    except BadInputError as error:
        return "out of memory" if isinstance(first_cause(error), MemoryError) else str(error)

reasons = {{}}
for path in pathlib.Path(sys.argv[1]).iterdir():
    by_client = [reason(source.read) for source in find_sources([path])]
    reasons[path.name] = by_client, reason(path.read_bytes)
print(json.dumps(reasons))
"""


def deflated_zeros(start, mebibytes):
    """A deflate stream made by repeating one block, as compressing that much would be slow."""
    packer = zlib.compressobj(wbits=-15)
    head = packer.compress(start) + packer.flush(zlib.Z_FULL_FLUSH)
    block = packer.compress(bytes(limits.MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    return head + block * mebibytes + packer.flush()


def dicom(**options):
    return scans.dicom_bytes(scans.ct_dataset(HU, **options))


def dicom_with(elements):
    data = dicom()
    at = data.index(b"\x10\x00\x10\x00PN")
    return data[:at] + elements + data[at:]


def deflated_dicom():
    data = dicom(syntax=uid.DeflatedExplicitVRLittleEndian)
    start = 144 + struct.unpack_from("<I", data, 140)[0]
    return data[:start] + deflated_zeros(zlib.decompress(data[start:], -15), 1000)


def huge_codestream(syntax, marker, offset, size):
    data = dicom(syntax=syntax)
    at = data.index(marker, data.index(b"\xe0\x7f\x10\x00")) + offset
    return data[:at] + size + data[at + len(size) :]


def png(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    data = scans.picture_bytes(np.zeros((1, 1), np.uint8))
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def jpeg_with_many_scans():
    data = scans.picture_bytes(np.zeros((64, 64), np.uint8), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * limits.MAX_JPEG_SCANS + data[-2:]


def tiff(pages, values=1):
    entry = struct.pack("<HHHII", 1, 273, 4, values, 0)
    chain = (entry + struct.pack("<I", 8 + 18 * (page + 1)) for page in range(pages))
    return b"II*\0\x08\0\0\0" + b"".join(chain)


def tiff_claiming(**tags):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.zeros((16, 16), np.uint8), tile=(16, 16), compression="zlib")
    buffer.seek(0)
    with tifffile.TiffFile(buffer) as file:
        for name, value in tags.items():
            file.pages[0].tags[name].overwrite(value)
    return buffer.getvalue()


def nrrd_claiming(sizes):
    (data,) = scans.nrrd_files([np.zeros((3, 3))] * 3, encoding="gzip").values()
    return data.replace(b"sizes: 3 3 3", b"sizes: " + sizes)


def nifti(*shape):
    header = nibabel.Nifti1Image(np.zeros((1, 1, 1), np.int16), np.eye(4)).header
    header.set_data_shape(shape)
    return header.binaryblock + bytes(100)


def zip_claiming(size, count=1):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.dcm", dicom())
        archive.filelist[0].file_size = size
        archive.filelist *= count
    return buffer.getvalue()


def nested_zip(depth):
    return scans.zip_bytes({"a.zip": nested_zip(depth - 1)}) if depth else dicom()


SEQUENCE = b"\x09\x00\x10\x10SQ\0\0\xff\xff\xff\xff"
OPEN_ITEM = b"\xfe\xff\x00\xe0\xff\xff\xff\xff"
EMPTY_ITEM = b"\xfe\xff\x00\xe0\0\0\0\0"
HUGE_VALUE = b"\x09\x00\x11\x10OB\0\0\xf0\xff\xff\xff"

# How to make each file, and what its reason says.
CASES = {
    "bytes.dcm": (lambda: dicom() + bytes(limits.MAX_SLICE_BYTES), "64 MiB"),
    "gzip.dcm.gz": (lambda: gzip.compress(b"")[:10] + deflated_zeros(dicom(), 1000), "64 MiB"),
    "deflate.dcm": (deflated_dicom, "64 MiB"),
    "pixels.png": (lambda: png(60_000), "pixels"),
    "pixels.dcm": (lambda: dicom(Rows=65535, Columns=65535), "pixels"),
    "pixels.nii": (lambda: nifti(30_000, 30_000, 1), "pixels"),
    "stretch.dcm": (
        lambda: scans.dicom_bytes(scans.ct_dataset(np.zeros((1500, 1500)), PixelSpacing=[1, 9])),
        "pixels",
    ),
    "jpeg.dcm": (
        lambda: huge_codestream(uid.JPEGLosslessSV1, b"\xff\xc3", 5, b"\xf0\0\xf0\0"),
        "pixel data is damaged",
    ),
    "jpeg-2000.dcm": (
        lambda: huge_codestream(uid.JPEG2000Lossless, b"\xff\x51", 6, b"\0\0\x70\0" * 2),
        "pixel data is damaged",
    ),
    "scans.jpg": (jpeg_with_many_scans, "JPEG scans"),
    "frames.dcm": (lambda: dicom(NumberOfFrames=2**31 - 1), "slices in one file"),
    "frames.nii": (lambda: nifti(8, 8, limits.MAX_FRAMES + 1), "slices in one file"),
    "frames.tif": (lambda: tiff(limits.MAX_FRAMES + 1), "slices in one file"),
    "volume.nii": (lambda: nifti(4096, 4096, 1000), "8 GiB"),
    "pixels.mha": (lambda: scans.metaimage_bytes(b"", (1, 30_000, 30_000)), "pixels"),
    "volume.mha": (lambda: scans.metaimage_bytes(b"", (1000, 4096, 4096)), "8 GiB"),
    "frames.nrrd": (lambda: nrrd_claiming(b"8 8 10001"), "slices in one file"),
    "volume.nrrd": (lambda: nrrd_claiming(b"4096 4096 1000"), "8 GiB"),
    "pixels.tif": (lambda: tiff_claiming(ImageWidth=60_000, ImageLength=60_000), "pixels"),
    "tiles.tif": (lambda: tiff_claiming(TileWidth=60_000, TileLength=60_000), "64 MiB"),
    "tags.tif": (lambda: tiff(1, values=2**30), "damaged"),
    "items.dcm": (lambda: dicom_with(SEQUENCE + EMPTY_ITEM * 10**6), "limit on its size"),
    "value.dcm": (lambda: dicom_with(SEQUENCE + OPEN_ITEM + HUGE_VALUE), "limit on its size"),
    "nesting.dcm": (lambda: dicom_with((SEQUENCE + OPEN_ITEM) * 5000), "damaged"),
    "member.zip": (lambda: zip_claiming(limits.MAX_SLICE_BYTES + 1), "64 MiB"),
    "expansion.zip": (lambda: zip_claiming(50 * limits.MIB, 100), "expands past the limit"),
    "files.zip": (lambda: zip_claiming(1, limits.MAX_ARCHIVE_FILES + 1), "50,000 files"),
    "index.zip": (lambda: zip_claiming(1, 170_000), "more files than the limit"),
    "nested.zip": (lambda: nested_zip(limits.MAX_ARCHIVE_DEPTH + 1), "nested past the limit"),
    "bzip2.zip": (lambda: scans.zip_bytes({"a": dicom()}, zipfile.ZIP_BZIP2), "not deflate"),
}


@pytest.fixture(scope="module")
def reasons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (make, _) in CASES.items():
        (folder / name).write_bytes(make())
    (folder / "sound.dcm").write_bytes(dicom(syntax=uid.JPEGLosslessSV1))
    return json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, folder]))


@pytest.mark.parametrize("name", CASES)
def test_refused_under_a_memory_cap(reasons, name):
    (by_client,), by_server = reasons[name]
    assert CASES[name][1] in by_client
    assert ("archive" if name.endswith(".zip") else CASES[name][1]) in by_server


def test_a_sound_file_is_read_under_the_same_cap(reasons):
    assert reasons["sound.dcm"] == [[None], None]
