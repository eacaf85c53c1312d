"""Sending requests to a server from several threads, and the slices to send."""

import http.client
import json
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from covidnets.errors import RefusedError
from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.prepare import prepare
from covidnets.imaging.screen import ScreenLimits, screen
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
        with_lung = measures.lung > 0.15
        try:
            screen(measures, ScreenLimits())
        except RefusedError:
            return False
        return with_lung

    drawn = (scans.dicom_bytes(scans.ct_dataset(each)) for each in scans.chests(3))
    return list(filter(has_lung, _real("dicom/covid-ct-md/covid/*") or drawn))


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
