"""Volumes in every format, and whatever else callers hold in memory."""

import csv
import gzip
import io
import zlib
from collections import Counter, defaultdict

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid

from covidnets.errors import BadInputError, SkippedError, UsageError
from covidnets.scans.anatomy import require_upright
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from covidnets.scans.sources import find_sources, sources_in, sources_of
from covidnets.scans.volumes import Volume
from tests import samples as scans

HU = np.stack([scans.small_chest(seed) for seed in range(3)])
GREYS = lung_window(HU)
SPACING = (2, scans.SPACING, scans.SPACING)
AFFINE = np.diag([-scans.SPACING, -scans.SPACING, 2, 1])


def check(sources, tolerance=0):
    slices = sorted((read_slice(source.read()) for source in sources), key=lambda s: s.position)
    assert np.diff([each.position for each in slices]).tolist() == [2, 2]
    assert np.abs(np.array([each.grey for each in slices], int) - GREYS).max() <= tolerance
    assert {(each.thickness, round(each.spacing, 4), each.sided) for each in slices} == {
        (2, 0.7, True)
    }


def nifti(values, affine=AFFINE):
    return list(sources_in("x.nii", nibabel.Nifti1Image(values.T, affine).to_bytes()))


def pair(kind=nibabel.Nifti1Pair, end=""):
    files = {name: nibabel.FileHolder(fileobj=io.BytesIO()) for name in ("header", "image")}
    kind(HU.T, AFFINE).to_file_map(files)
    pack = gzip.compress if end else bytes
    names = {"header": f"x.hdr{end}", "image": f"x.img{end}"}
    return {names[name]: pack(holder.fileobj.getvalue()) for name, holder in files.items()}


def metaimage(voxels=None, name="x.raw", **fields):
    header = scans.metaimage_bytes(b"", HU.shape, ElementDataFile=name, **fields)
    return {"x.mhd": header, name: voxels or HU.tobytes()}


FILES = {
    "nifti pair": pair,
    "nifti-2 pair": lambda: pair(nibabel.Nifti2Pair),
    "gzipped pair": lambda: pair(end=".gz"),
    "nrrd": lambda: scans.nrrd_files(HU),
    "nrrd gzip ras": lambda: scans.nrrd_files(HU, encoding="gzip", space="RAS", dtype=">f4"),
    "nrrd bzip2": lambda: scans.nrrd_files(HU, encoding="bzip2", space="LAS"),
    "nhdr": lambda: scans.nrrd_files(HU, "x.nhdr"),
    "nhdr gzip": lambda: scans.nrrd_files(HU, "x.nhdr", "gzip"),
    "mha": lambda: {"x.mha": scans.metaimage_bytes(HU.tobytes(), HU.shape)},
    "mha zlib": lambda: {
        "x.mha": scans.metaimage_bytes(zlib.compress(HU.tobytes()), HU.shape, CompressedData=True)
    },
    "mhd": metaimage,
    "mhd named apart": lambda: metaimage(name="y/z.bin"),
    "mhd zraw": lambda: metaimage(zlib.compress(HU.tobytes()), "x.zraw", CompressedData=True),
    "mhd big-endian": lambda: metaimage(HU.astype(">i2").tobytes(), ElementByteOrderMSB=True),
    "mhd header size": lambda: metaimage(b"spare" + HU.tobytes(), HeaderSize=-1),
    "mhd turned": lambda: metaimage(
        np.rot90(HU[::-1], axes=(1, 2)).tobytes(),
        TransformMatrix="0 1 0 -1 0 0 0 0 -1",
        DimSize=f"{HU.shape[1]} {HU.shape[2]} 3",
    ),
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("name", FILES)
def test_formats_in_a_folder_and_in_an_archive(tmp_path, name):
    files = FILES[name]()
    write(tmp_path, files)
    check(find_sources([tmp_path]))
    check(sources_in("x.zip", scans.zip_bytes(files)))


@pytest.mark.parametrize("name", ["nifti pair", "mhd", "nhdr gzip"])
def test_either_half_of_a_pair_stands_for_it_and_both_must_stay_unchanged(tmp_path, name):
    write(tmp_path, FILES[name]())
    header, voxels = sorted(tmp_path.iterdir())
    for paths in ([header], [voxels], [voxels, header]):
        sources = list(find_sources(paths))
        check(sources)
        assert sources[0].origin == header
    voxels.write_bytes(voxels.read_bytes() + b"more")
    with pytest.raises(BadInputError, match="changed"):
        sources[0].read()
    assert next(find_sources([header])).stamp != sources[0].stamp


@pytest.mark.parametrize("name", ["../out.raw", "{}/out.raw", "link.raw", "up/out.raw", "no.raw"])
@pytest.mark.parametrize("kind", ["mhd", "nhdr"])
def test_a_header_cannot_reach_outside_its_folder(tmp_path, kind, name):
    header = FILES[kind]()[f"x.{kind}"].replace(b"x.raw", name.format(tmp_path).encode())
    write(tmp_path, {"out.raw": HU.tobytes(), f"in/x.{kind}": header})
    (tmp_path / "in/link.raw").symlink_to(tmp_path / "out.raw")
    (tmp_path / "in/up").symlink_to(tmp_path)
    (source,) = find_sources([tmp_path / f"in/x.{kind}"])
    assert "outside its folder" in str(source.refusal)
    assert source.volume == source.path
    with pytest.raises(BadInputError):
        read_slice(header)


@pytest.mark.parametrize("name", ["nrrd gzip ras", "nrrd bzip2", "mha zlib"])
def test_damaged_compressed_voxels(name):
    ((name, data),) = FILES[name]().items()
    for damaged in (data[:-9000] + b"\xff" * 3000 + data[-6000:], data[:-2]):
        with pytest.raises(BadInputError, match="damaged"):
            next(sources_in(name, damaged)).read()


def test_an_analyze_pair_states_no_orientation(tmp_path):
    write(tmp_path, pair(nibabel.AnalyzeImage))
    (source,) = find_sources([tmp_path])
    assert "orientation" in str(source.refusal)


@pytest.mark.parametrize(
    "values",
    [
        (HU + 1024).astype(np.uint16),
        HU - 1024,
        HU.view(np.uint16),
        -HU,
        GREYS,
        GREYS.astype(np.float32) / 255,
        GREYS.astype(np.uint16) * 257,
    ],
)
def test_values_with_one_reading(values):
    check(nifti(values))


@pytest.mark.parametrize(
    "values",
    [
        (HU + 1024) / np.ptp(HU) * 255,
        (HU + 1024) / np.ptp(HU),
        (HU - HU.mean()) / HU.std(),
        HU.clip(-160, 240),
        HU + 400,
    ],
)
def test_values_without_a_reading_are_named(values):
    source, *_ = nifti(values)
    with pytest.raises(BadInputError, match=r"air seems to lie at .*\d and soft tissue at .*\d"):
        source.read()


def test_a_mask_is_skipped():
    for source in nifti((HU < -500).astype(np.uint8) * 255):
        with pytest.raises(SkippedError, match="mask"):
            source.read()


@pytest.mark.parametrize(
    ("values", "affine"),
    [
        (HU, np.eye(4)),
        (HU[:1], np.eye(4)),
        (HU.T, np.eye(4)),
        (HU[:, ::-1], AFFINE),
        (HU.swapaxes(1, 2), AFFINE),
    ],
)
def test_an_orientation_that_the_anatomy_contradicts(values, affine):
    source, *_ = nifti(values, affine)
    with pytest.raises(BadInputError, match="orientation does not fit"):
        source.read()


def test_an_identity_matrix_that_the_anatomy_bears_out_says_nothing_of_sizes_or_sides():
    found = read_slice(nifti(HU[:, ::-1, ::-1], np.eye(4))[0].read())
    np.testing.assert_array_equal(found.grey, GREYS[0])
    assert (found.spacing, found.thickness, found.sided) == (None, None, False)


def test_real_scans_pass_only_upright(real_data):
    scans_by_person = defaultdict(list)
    with (real_data / "outside/slices.csv").open(encoding="utf-8") as table:
        for row in csv.DictReader(table):
            if row["split"] == "train" and row["position_mm"]:
                scans_by_person[row["person"]].append(real_data / "outside" / row["path"])
    refused = Counter()
    for paths in scans_by_person.values():
        greys = np.array([read_slice(path.read_bytes()).grey[::3, ::3] for path in paths[1::3]])
        for turns in range(3):
            try:
                require_upright(np.rot90(greys, turns, axes=(1, 2)), is_placeholder=False)
            except BadInputError:
                refused[90 * turns] += 1
    print(f"refused, of {len(scans_by_person)} scans, by degrees turned: {dict(refused)}")
    assert refused[0] == 0
    assert min(refused[90], refused[180]) >= 0.9 * len(scans_by_person) > 0


def test_a_lung_without_air_does_not_make_a_volume_sideways():
    values = HU.copy()
    values[:, 8:-8, 18:64] = values[:, 8:-8, 18:64].clip(30)
    assert (read_slice(nifti(values)[1].read()).grey == lung_window(values[1])).all()


@pytest.mark.parametrize(
    "volume",
    [
        Volume(HU, SPACING),
        Volume(HU[::-1].astype(">f8"), SPACING, "IPL"),
        Volume(HU.T[::-1, ::-1], SPACING[::-1], "RAS", name="chest"),
    ],
)
def test_arrays(volume):
    sources = list(sources_of(volume))
    check(sources)
    assert {source.volume for source in sources} == {volume.name or "<volume 0>"}


def test_an_array_that_is_refilled_is_refused():
    values = HU.copy()
    source, *_ = sources_of(Volume(values, SPACING))
    values[0] = HU[1]
    with pytest.raises(BadInputError, match="changed"):
        source.read()


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: sources_of(HU), r"covidnets\.Volume\(array, spacing="),
        (lambda: sources_of(["a.dcm", HU[0]]), r"covidnets\.Volume"),
        (lambda: sources_of(None), "Pass paths"),
        (lambda: sources_of(io.StringIO("text")), "binary mode"),
        (lambda: sources_of([Volume(HU, SPACING, name="a")] * 2), "same name"),
        (lambda: Volume(HU[0], SPACING), "three axes"),
        (lambda: Volume(HU, (1, 0, 1)), "spacing"),
        (lambda: Volume(HU, 1), "spacing"),
        (lambda: Volume(HU, SPACING, "LRS"), "axes"),
    ],
)
def test_what_cannot_be_classified_says_what_to_pass(make, advice):
    with pytest.raises(UsageError, match=advice):
        make()


@pytest.mark.parametrize("syntax", [None, *scans.LOSSLESS_SYNTAXES.values()])
def test_datasets_as_built_and_as_read(syntax):
    options = {"syntax": syntax or uid.ExplicitVRLittleEndian}
    built = [scans.ct_dataset(each, 2 * index, **options) for index, each in enumerate(HU)]
    check(sources_of(pydicom.dcmread(io.BytesIO(scans.dicom_bytes(each))) for each in built))
    for dataset in built if syntax is None else ():
        del dataset.file_meta
    check(sources_of(built))
    check(sources_of(scans.enhanced_dataset(HU, **options)))
    assert next(sources_of(built[0])).header.patient_id == scans.PATIENT_ID


def test_a_dataset_without_pixels_fails_alone():
    whole, bare = scans.ct_dataset(HU[0]), scans.ct_dataset(HU[0])
    del bare.PixelData
    first, second = sources_of([bare, whole])
    assert "no pixel data" in str(first.refusal)
    np.testing.assert_array_equal(read_slice(second.read()).grey, GREYS[0])


def test_file_objects(tmp_path):
    written = io.BytesIO()
    written.write(scans.nifti_image(HU).to_bytes())
    check(sources_of(written))
    (tmp_path / "x").write_bytes(written.getvalue())
    with (tmp_path / "x").open("rb") as file:
        sources = list(sources_of([file]))
    check(sources)
