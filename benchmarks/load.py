"""Sending requests to a server from several threads, and the slices to send."""

import gzip
import http.client
import io
import json
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pydicom
import tritonclient.grpc as triton

from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.prepare import prepare
from covidnets.imaging.screen import ScreenLimits, passes
from covidnets.scans.reading import read_slice
from tests import samples as scans
from tests.models import picture
from tests.servers import inputs_of, rows


def _real(pattern):
    folder = os.environ.get("COVIDNETS_TEST_DATA")
    return [path.read_bytes() for path in sorted(Path(folder).glob(pattern))] if folder else []


@cache
def pictures():
    return _real("as-published/*/*/*.png") or [picture(seed) for seed in range(8)]


@cache
def dicom_slices():
    """One series' slices with plenty of lung, so that the same ones reach any side's networks."""

    def has_lung(file):
        measures = prepare(read_slice(file), CanvasSize()).measures
        return measures.lung > 0.15 and passes(measures, ScreenLimits())

    drawn = (scans.dicom_bytes(scans.ct_dataset(each)) for each in scans.chests(3))
    return list(filter(has_lung, _real("dicom/covid-ct-md/covid/*") or drawn))


def write_pictures(folder, count):
    folder.mkdir()
    for index in range(count):
        (folder / f"{index}.png").write_bytes(pictures()[index % len(pictures())])
    return folder


def write_series(folder, count):
    """One series of thin slices, compressed as the files came."""
    folder.mkdir()
    datasets = [pydicom.dcmread(io.BytesIO(file)) for file in dicom_slices()]
    for index in range(count):
        dataset = datasets[index * len(datasets) // count]
        dataset.SOPInstanceUID, dataset.InstanceNumber = scans.make_uid(index), index + 1
        dataset.ImagePositionPatient[2] = index
        dataset.save_as(folder / f"IM{index}")
    return folder


def write_volume(stem, count):
    datasets = [pydicom.dcmread(io.BytesIO(file)) for file in dicom_slices()]
    slices = [pydicom.pixels.apply_rescale(each.pixel_array, each) for each in datasets]
    slices = [slices[index * len(slices) // count].astype(np.int16) for index in range(count)]
    path = stem.with_suffix(".nii.gz")
    path.write_bytes(gzip.compress(scans.nifti_image(slices, step=1).to_bytes(), 1))
    return path


WRITERS = {"pictures": write_pictures, "DICOM series": write_series, "NIfTI volume": write_volume}


@contextmanager
def over_grpc(server):
    with triton.InferenceServerClient(server.url) as client:
        yield lambda file: client.infer("covidnets", inputs_of({"IMAGE": rows([file])})).as_numpy(
            "PROBABILITIES"
        )[0]


@contextmanager
def over_http(server):
    def call(file):
        tensor = {
            "name": "IMAGE",
            "shape": [1, 1],
            "datatype": "BYTES",
            "parameters": {"binary_data_size": 4 + len(file)},
        }
        header = json.dumps({"inputs": [tensor], "outputs": [{"name": "PROBABILITIES"}]}).encode()
        body = header + struct.pack("<I", len(file)) + file
        connection.request(
            "POST",
            "/v2/models/covidnets/infer",
            body,
            {"Inference-Header-Content-Length": len(header)},
        )
        return np.array(json.load(connection.getresponse())["outputs"][0]["data"])

    with closing(http.client.HTTPConnection("127.0.0.1", server.http_port)) as connection:
        yield call


def drive(connect, items, count, concurrency):
    """Send `count` of the items. Returns each request's seconds, and the seconds in all."""
    turns = iter(range(count))

    def caller(_):
        seconds = []
        with connect() as call:
            for turn in turns:
                started = time.perf_counter()
                call(items[turn % len(items)])
                seconds.append(time.perf_counter() - started)
        return seconds

    with ThreadPoolExecutor(concurrency) as pool:
        started = time.perf_counter()
        seconds = [each for own in pool.map(caller, range(concurrency)) for each in own]
        return seconds, time.perf_counter() - started
