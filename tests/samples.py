"""Synthetic scans, drawn from the phantom and stored in the ways that scanners and tools use."""

import gzip
import io
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import imagecodecs
import nibabel
import nrrd
import numpy as np
from PIL import Image
from pydicom import dcmwrite, uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

from covidnets.imaging.phantom import draw_hounsfield

# Tests look for these in logs and messages.
PATIENT_NAME = "Phantom^Secret"
PATIENT_ID = "SECRET-4711"

SPACING = 0.7
LOSSLESS_SYNTAXES = {
    "implicit": uid.ImplicitVRLittleEndian,
    "explicit": uid.ExplicitVRLittleEndian,
    "big-endian": uid.ExplicitVRBigEndian,
    "deflate": uid.DeflatedExplicitVRLittleEndian,
    "rle": uid.RLELossless,
    "jpeg-lossless": uid.JPEGLosslessSV1,
    "jpeg-ls": uid.JPEGLSLossless,
    "jpeg-2000": uid.JPEG2000Lossless,
}


@cache
def chest(seed=0):
    """The phantom in Hounsfield units."""
    hounsfield = draw_hounsfield(seed)
    hounsfield.flags.writeable = False
    return hounsfield


def small_chest(seed=0):
    """A coarse slice that is quick to encode. Its odd, unequal sides show mixed-up axes."""
    return chest(seed)[96:420:4, 4:512:4]


def chests(count, seed=0):
    """Slices from feet to head. Three drawings take turns, with opacities if the seed is odd."""
    return [chest(seed + 2 * (index % 3)) for index in range(count)]


def make_uid(*words):
    return uid.generate_uid(entropy_srcs=[repr(words)])


def window(hounsfield, level, width):
    return ((hounsfield - level) / width + 0.5) * 255


def picture_bytes(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    picture.save(buffer, format, **options)
    return buffer.getvalue()


def tiff_bytes(pages, **options):
    first, *rest = map(Image.fromarray, pages)
    return picture_bytes(first, "TIFF", save_all=True, append_images=rest, **options)


def dataset_of(**attributes):
    """A data set with these attributes. None leaves one out."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def ct_dataset(
    hounsfield, position=0.0, series="chest", syntax=uid.ExplicitVRLittleEndian, **attributes
):
    """One CT slice. `stored=` replaces its stored values, and other keywords its attributes."""
    stored = attributes.pop("stored", None)
    stored = (hounsfield + 1024).astype(np.uint16) if stored is None else stored
    classic = {
        "SOPInstanceUID": make_uid(series, position),
        "ImagePositionPatient": [-180, -180, position],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [SPACING, SPACING],
        "SliceThickness": 2,
        "RescaleIntercept": -1024,
        "RescaleSlope": 1,
    }
    return _image([stored], series, syntax, classic | attributes)


def enhanced_dataset(
    slices, step=2.0, series="enhanced", syntax=uid.ExplicitVRLittleEndian, **attributes
):
    """An Enhanced CT file, whose frames each have a position and a rescale of their own."""
    offsets = [1024 + 10 * (index % 3) for index in range(len(slices))]
    shared = dataset_of(
        PlaneOrientationSequence=[dataset_of(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[dataset_of(PixelSpacing=[SPACING, SPACING], SliceThickness=step)],
    )
    groups = [
        dataset_of(
            PlanePositionSequence=[dataset_of(ImagePositionPatient=[-180, -180, index * step])],
            PixelValueTransformationSequence=[
                dataset_of(RescaleIntercept=-offset, RescaleSlope=1, RescaleType="HU")
            ],
        )
        for index, offset in enumerate(offsets)
    ]
    enhanced = {
        "SOPClassUID": uid.EnhancedCTImageStorage,
        "SOPInstanceUID": make_uid(series, "frames"),
        "NumberOfFrames": len(slices),
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": groups,
    }
    frames = [(each + by).astype(np.uint16) for each, by in zip(slices, offsets, strict=True)]
    return _image(frames, series, syntax, enhanced | attributes)


def dicom_bytes(dataset):
    buffer = io.BytesIO()
    dcmwrite(buffer, dataset, enforce_file_format=True)
    return buffer.getvalue()


def write_series(folder, count=6, seed=0, step=2.0, series=None, **options):
    """Write one file per slice, from feet to head, and return their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"IM{index + 1:04}.dcm" for index in range(count)]
    for index, (path, hounsfield) in enumerate(zip(paths, chests(count, seed), strict=True)):
        dataset = ct_dataset(
            hounsfield, index * step, series or folder.name, InstanceNumber=index + 1, **options
        )
        path.write_bytes(dicom_bytes(dataset))
    return paths


def nifti_image(slices, step=2.0, axes="LPS", version=nibabel.Nifti1Image):
    """A volume whose axes point to `axes`, such as "RAS" or "SPL"."""
    image = version(np.stack(slices).T, np.diag([-SPACING, -SPACING, step, 1]))
    start, end = map(nibabel.orientations.axcodes2ornt, ("LPS", axes))
    return image.as_reoriented(nibabel.orientations.ornt_transform(start, end))


def write_nifti(path, count=6, seed=0, **options):
    data = nifti_image(chests(count, seed), **options).to_bytes()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def nrrd_files(slices, name="x.nrrd", encoding="raw", space="LPS", dtype="<i2"):
    """A volume as pynrrd writes it, by file name. A name that ends in .nhdr gives two files."""
    signs = [1 if side in "LPS" else -1 for side in space]
    steps = np.diag([SPACING, SPACING, 2]) * signs
    header = {
        "space": space,
        "space directions": steps,
        "encoding": encoding,
        "content": PATIENT_ID,
    }
    with tempfile.TemporaryDirectory() as folder:
        nrrd.write(
            f"{folder}/{name}", np.stack(slices).astype(dtype).T, header, compression_level=1
        )
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def metaimage_bytes(voxels=b"", shape=(), **fields):
    """A header, and the voxels after it. `shape` is slices, rows and columns."""
    header = {
        "ObjectType": "Image",
        "NDims": len(shape),
        "Name": PATIENT_ID,
        "DimSize": " ".join(map(str, shape[::-1])),
        "ElementSpacing": f"{SPACING} {SPACING} 2",
        "ElementType": "MET_SHORT",
    } | fields
    header["ElementDataFile"] = header.pop("ElementDataFile", "LOCAL")
    return "".join(f"{name} = {value}\n" for name, value in header.items()).encode() + voxels


def zip_bytes(members, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _image(frames, series, syntax, attributes):
    bits = frames[0].itemsize * 8
    common = {
        "SOPClassUID": uid.CTImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "Modality": "CT",
        "PatientName": PATIENT_NAME,
        "PatientID": PATIENT_ID,
        "PatientBirthDate": "19700101",
        "PatientSex": "O",
        "PatientPosition": "HFS",
        "StudyInstanceUID": make_uid("study"),
        "StudyID": "1",
        "StudyDate": "20200401",
        "StudyTime": "120000",
        "AccessionNumber": "",
        "ReferringPhysicianName": "",
        "SeriesInstanceUID": make_uid(series),
        "SeriesNumber": 1,
        "InstanceNumber": 1,
        "FrameOfReferenceUID": make_uid("frame of reference"),
        "Rows": frames[0].shape[0],
        "Columns": frames[0].shape[1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": (attributes.get("BitsStored") or bits) - 1,
        "PixelRepresentation": int(frames[0].dtype.kind == "i"),
    }
    fragments = attributes.pop("fragments", 1)
    dataset = dataset_of(**common | attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    encoded = [_encode(np.ascontiguousarray(each), syntax, dataset.BitsStored) for each in frames]
    if syntax.is_compressed:
        dataset.add_new("PixelData", "OB", encapsulate(encoded, fragments, has_bot=False))
    else:
        dataset.add_new("PixelData", "OW", b"".join(encoded))
    return dataset


def _encode(frame, syntax, bits):
    if not syntax.is_compressed:
        order = "<" if syntax.is_little_endian else ">"
        return frame.astype(frame.dtype.newbyteorder(order)).tobytes()
    if syntax == uid.JPEG2000Lossless:
        return imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True)
    unsigned = frame.view(f"u{frame.itemsize}") & ((1 << bits) - 1)
    if syntax == uid.JPEGLSLossless:
        return imagecodecs.jpegls_encode(unsigned)
    if syntax == uid.JPEGLosslessSV1:
        return imagecodecs.jpeg8_encode(unsigned, lossless=True, predictor=1, bitspersample=bits)
    planes = [(unsigned >> shift).astype(np.uint8) for shift in range(bits - 1 & ~7, -1, -8)]
    segments = [imagecodecs.packbits_encode(plane) for plane in planes]
    segments = [segment + bytes(len(segment) % 2) for segment in segments]
    table = np.zeros(16, "<u4")
    table[: len(segments) + 1] = len(segments), *np.cumsum([64, *map(len, segments[:-1])])
    return table.tobytes() + b"".join(segments)
