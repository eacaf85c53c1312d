"""What a source sends names nobody. Its header, which stays on the client, names everything."""

import gzip
import io

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, PngImagePlugin
from pydicom import uid

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans.header import NO_HEADER
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from covidnets.scans.sources import sources_in
from tests import samples as scans

HU = scans.small_chest()
GREY = lung_window(HU)
SECRET = scans.PATIENT_ID.encode()


def dicom(syntax, dataset_of=lambda **options: scans.ct_dataset(HU, **options)):
    dataset = dataset_of(syntax=syntax, InstitutionName="Secret", ImageComments="Secret")
    dataset.private_block(9, "Secret", create=True).add_new(1, "LO", "Secret")
    dataset.preamble = SECRET.ljust(128)
    return scans.dicom_bytes(dataset) + SECRET


def dicom_with_comment(syntax, marker):
    dataset = scans.ct_dataset(HU, syntax=syntax)
    frame = pydicom.encaps.get_frame(dataset.PixelData, 0)
    at = frame.index(b"\xff\x52") if syntax == uid.JPEG2000Lossless else 2
    comment = marker + (len(SECRET) + 4).to_bytes(2) + b"\0\1" + SECRET
    dataset.PixelData = pydicom.encaps.encapsulate([frame[:at] + comment + frame[at:] + SECRET])
    return scans.dicom_bytes(dataset)


def picture(kind, orientation=1):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({0x010E: scans.PATIENT_ID, 0x0112: orientation})
    text.add_text("Comment", scans.PATIENT_ID)
    metadata = {"exif": exif, "pnginfo": text, "comment": SECRET, "xmp": SECRET}
    stored = GREY[::-1, ::-1] if orientation == 3 else GREY
    return scans.picture_bytes(stored, kind, lossless=True, quality=100, **metadata) + SECRET


def tiff():
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, GREY, description=scans.PATIENT_ID)
    return buffer.getvalue()


def nifti():
    image = scans.nifti_image([HU])
    image.header["descrip"] = image.header["aux_file"] = SECRET
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", SECRET))
    return image.to_bytes()


FILES = {
    **{
        name: lambda syntax=syntax: dicom(syntax)
        for name, syntax in scans.LOSSLESS_SYNTAXES.items()
    },
    "frames": lambda: dicom(
        uid.RLELossless, lambda **each: scans.enhanced_dataset([HU] * 2, **each)
    ),
    "jpeg-comment": lambda: dicom_with_comment(uid.JPEGLosslessSV1, b"\xff\xfe"),
    "jpeg-ls-application": lambda: dicom_with_comment(uid.JPEGLSLossless, b"\xff\xe3"),
    "jpeg-2000-comment": lambda: dicom_with_comment(uid.JPEG2000Lossless, b"\xff\x64"),
    **{kind: lambda kind=kind: picture(kind) for kind in ("png", "jpeg", "webp", "bmp")},
    "turned-jpeg": lambda: picture("jpeg", 3),
    "gzip": lambda: gzip.compress(picture("png"), 0),
    "tiff": tiff,
    "nifti": nifti,
    "nrrd": lambda: scans.nrrd_files([HU])["x.nrrd"],
    "metaimage": lambda: scans.metaimage_bytes(HU.tobytes(), (1, *HU.shape)),
}


@pytest.mark.parametrize("name", FILES)
def test_only_pixels_are_sent(name):
    data = FILES[name]()
    assert SECRET in data
    for source in sources_in("x", data):
        sent = source.read()
        for text in (b"secret", b"19700101", b"20200401", uid.PYDICOM_ROOT_UID.encode()):
            assert text not in sent.lower()
        found = read_slice(sent)
        assert (found.study, found.series) == (None, None)
        assert np.abs(found.grey.astype(int) - GREY).max() <= (2 if name.endswith("jpeg") else 0)


def test_the_header_and_the_slice_agree_with_the_file():
    dataset = scans.ct_dataset(
        HU,
        12.5,
        SpecificCharacterSet="ISO_IR 144",
        PatientName="Иванов^Иван",
        IssuerOfPatientID="Ward",
        AccessionNumber="A1",
        SeriesDescription="Lung",
        ConvolutionKernel=["Br59", "3"],
        AcquisitionNumber=2,
        ImagesInAcquisition=300,
    )
    (source,) = sources_in("x", scans.dicom_bytes(dataset))
    header, found = source.header, read_slice(source.read())
    assert header.patient_and_study() == {
        keyword: str(dataset.get(keyword, "")) for keyword in header.patient_and_study()
    }
    assert (header.series_description, header.kernel) == ("Lung", "Br59\\3")
    assert (header.series_number, header.acquisition_number, header.image_count) == (1, 2, 300)
    assert (header.position, header.thickness) == (found.position, found.thickness) == (12.5, 2)
    assert (found.spacing, found.sided) == (scans.SPACING, True)
    assert "Иван" not in repr(source) + repr(header)


def test_what_a_file_does_not_state_stays_unknown():
    bare = dict.fromkeys(("PixelSpacing", "SliceThickness", "ImageOrientationPatient"))
    for data in (scans.dicom_bytes(scans.ct_dataset(HU, **bare)), imagecodecs.png_encode(GREY)):
        found = read_slice(data)
        assert (found.spacing, found.thickness, found.sided) == (None, None, False)
    assert next(sources_in("x", data)).header == NO_HEADER


@pytest.mark.parametrize(
    ("options", "length", "refusal"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, None, SkippedError),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, None, SkippedError),
        ({"Modality": "MR"}, None, SkippedError),
        ({}, -100, BadInputError),
        ({}, -HU.nbytes - 100, BadInputError),
    ],
)
def test_a_refused_slice_keeps_its_header(options, length, refusal):
    (source,) = sources_in("x", scans.dicom_bytes(scans.ct_dataset(HU, **options))[:length])
    with pytest.raises(refusal):
        source.read()
    assert source.header.patient_id == scans.PATIENT_ID
    assert source.header.series_uid == scans.make_uid("chest")


def test_half_a_patient_id_is_none():
    data = scans.dicom_bytes(scans.ct_dataset(HU))
    (source,) = sources_in("x", data[: data.index(SECRET) + 8])
    assert (source.header.patient_name, source.header.patient_id) == (scans.PATIENT_NAME, "")


def test_stacks_and_time_points_of_one_file_differ_in_phase():
    dataset = scans.enhanced_dataset([HU] * 4)
    contents = [("1", 1), ("1", 1), ("2", 1), ("1", 2)]
    for group, (stack, time) in zip(
        dataset.PerFrameFunctionalGroupsSequence, contents, strict=True
    ):
        group.FrameContentSequence = [scans.dataset_of(StackID=stack, TemporalPositionIndex=time)]
    headers = [source.header for source in sources_in("x", scans.dicom_bytes(dataset))]
    phases = [header.phase for header in headers]
    assert [phases.index(phase) for phase in phases] == [0, 0, 2, 3]
    assert len({header.geometry for header in headers}) == 1
