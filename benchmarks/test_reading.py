"""Reading and preparing slices: against a plain pipeline, and as studies grow."""

import gzip
import json
import struct
import subprocess
import sys
import time
import zipfile
import zlib
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import imagecodecs
import numpy as np
import pytest

from benchmarks.plain_reading import SIZE, with_pydicom_and_scipy
from covidnets.imaging.prepare import prepare
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from tests import samples as scans

STORAGE = {"uncompressed": "explicit", "jpeg-lossless": "jpeg-lossless"}


def with_covidnets(data):
    return prepare(read_slice(data), SIZE).canvas


PIPELINES = {"covidnets": with_covidnets, "pydicom+scipy": with_pydicom_and_scipy}


@pytest.fixture(params=STORAGE)
def data(request):
    syntax = scans.LOSSLESS_SYNTAXES[STORAGE[request.param]]
    return scans.dicom_bytes(scans.ct_dataset(scans.chest(1), syntax=syntax, BitsStored=12))


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_read_and_prepare(benchmark, request, data, pipeline):
    benchmark.group = f"read and prepare, {request.node.callspec.params['data']}"
    canvas = benchmark.pedantic(PIPELINES[pipeline], [data], rounds=100, warmup_rounds=3)
    assert np.corrcoef(canvas.ravel(), with_covidnets(data).ravel())[0, 1] > 0.8


def test_half_the_time_of_the_plain_pipeline(benchmark, request, data):
    seconds = {name: [] for name in PIPELINES}

    def race():
        for name, pipeline in PIPELINES.items():
            start = time.process_time()
            pipeline(data)
            seconds[name].append(time.process_time() - start)

    benchmark.group = "read and prepare, both pipelines in turn"
    benchmark.pedantic(race, rounds=60)
    ours, theirs = map(min, seconds.values())
    name = f"read and prepare, {request.node.callspec.id}"
    benchmark.extra_info["figures"] = {
        f"{name}, ms": 1e3 * ours,
        f"{name}, share of pydicom + SciPy": ours / theirs,
    }
    assert ours <= theirs / 2


def repeated(items, count):
    return islice(cycle(items), count)


def write_folder(path, count):
    path.mkdir()
    files = [scans.dicom_bytes(scans.ct_dataset(each)) for each in scans.chests(3)]
    for index, data in enumerate(repeated(files, count)):
        (path / f"IM{index}").write_bytes(data)


def write_zip(path, count):
    files = [scans.dicom_bytes(scans.ct_dataset(each)) for each in scans.chests(3)]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        for index, data in enumerate(repeated(files, count)):
            archive.writestr(f"IM{index}", data)


def stream_enhanced(file, count):
    dataset = scans.enhanced_dataset([np.zeros((1, 1))] * count, Rows=512, Columns=512)
    del dataset.PixelData
    frames = [(each + 1024).tobytes() for each in scans.chests(3)]
    file.write(scans.dicom_bytes(dataset))
    file.write(b"\xe0\x7f\x10\x00OW\0\0" + struct.pack("<I", count * len(frames[0])))
    file.writelines(repeated(frames, count))


def write_enhanced(path, count):
    with path.open("wb") as file:
        stream_enhanced(file, count)


def write_zipped_enhanced(path, count):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive,
        archive.open("frames.dcm", "w") as file,
    ):
        stream_enhanced(file, count)


def write_nifti(path, count, axes="LPS"):
    image = scans.nifti_image(scans.chests(1), axes=axes)
    shape = [count if axis == "S" else 512 for axis in axes]
    image.header.set_data_shape(shape)
    image.header.set_data_offset(352)
    voxels = np.broadcast_to(image.dataobj, shape)
    with gzip.open(path, "wb", compresslevel=0) as file:
        file.write(image.header.binaryblock + bytes(4))
        file.writelines(voxels[..., plane].tobytes("F") for plane in range(shape[2]))


def write_metaimage(path, count):
    packer = zlib.compressobj(0)
    with path.open("wb") as file:
        file.write(scans.metaimage_bytes(b"", (count, 512, 512), CompressedData=True))
        file.writelines(map(packer.compress, repeated([scans.chest().tobytes()], count)))
        file.write(packer.flush())


def write_tiff(path, count):
    pages = np.broadcast_to(lung_window(scans.chest()), (count, 512, 512))
    path.write_bytes(
        imagecodecs.tiff_encode(pages, compression="packbits", photometric="minisblack")
    )


# Deflate level 0 takes the readers' compressed paths, without minutes of packing first.
CONTAINERS = {
    "folder": write_folder,
    "zip": write_zip,
    "enhanced": write_enhanced,
    "enhanced-in-zip": write_zipped_enhanced,
    "nifti": write_nifti,
    "nifti-sagittal": lambda path, count: write_nifti(path, count, "PSL"),
    "metaimage": write_metaimage,
    "tiff": write_tiff,
}

SPLIT = """
import json, pathlib, re, sys, time
import nibabel, pydicom, tifffile  # Their import time would flatter the smaller study.
from covidnets.scans.sources import find_sources
from covidnets.scans.reading import read_slice

start = time.process_time()
sources = []
for source in find_sources([pathlib.Path(sys.argv[1])]):
    source.read()
    sources.append(source)
assert read_slice(sources[len(sources) // 2].read()).grey.shape == (512, 512)
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
seconds = time.process_time() - start
print(json.dumps({"slices": len(sources), "cpu_seconds": seconds, "peak_mb": int(peak) / 1000}))
"""


@pytest.mark.parametrize("container", CONTAINERS)
def test_splitting_grows_linearly_in_bounded_memory(benchmark, tmp_path, container):
    def split(count):
        return json.loads(subprocess.check_output([sys.executable, "-c", SPLIT, paths[count]]))

    benchmark.group = "split 3,000 slices"
    with TemporaryDirectory(dir=tmp_path) as folder:  # pytest would keep these gigabytes.
        paths = {count: Path(folder, f"study-{count}") for count in (300, 3000)}
        for count, path in paths.items():
            CONTAINERS[container](path, count)
        small, large = split(300), benchmark.pedantic(split, [3000])
    benchmark.extra_info.update(small=small, large=large)
    benchmark.extra_info["figures"] = {f"splitting 3,000 slices, {container}, MB": large["peak_mb"]}
    assert (small["slices"], large["slices"]) == (300, 3000)
    assert large["cpu_seconds"] < 15 * small["cpu_seconds"]
    # The client has 300 MB in all, and needs some for gRPC, slices in flight and reports.
    assert large["peak_mb"] < 200
