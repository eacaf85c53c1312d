"""Bodies of every size and kind on the HTTP ports, against the real Triton."""

import gzip
import json
import subprocess
from http.client import HTTPConnection

import numpy as np
import pytest

from covidnets.scans.limits import MAX_SLICE_BYTES
from covidnets.server.endpoints import MAX_HTTP_BYTES
from tests import samples as scans
from tests.models import picture
from tests.servers import INFER, ONE_FILE, PATIENCE, http

(LENGTH,) = ONE_FILE


@pytest.fixture(autouse=True)
def _triton_survives(server):
    triton = server.triton()
    yield
    assert http(server.http_port, INFER, picture(0), ONE_FILE)[0] == 200
    assert server.triton() == triton


def tensor(datatype="BYTES", shape=(1, 1), **fields):
    described = {"name": "IMAGE", "datatype": datatype, "shape": shape, **fields}
    return json.dumps({"inputs": [described]}).encode()


@pytest.mark.parametrize("side", [1536, 2048, 4096])
@pytest.mark.parametrize("options", [[], ["-H", "Transfer-Encoding: chunked"]])
def test_curl_may_send_a_large_slice(server, side, options):
    pixels = scans.chest().repeat(side // 512, 0).repeat(side // 512, 1)
    file = scans.dicom_bytes(scans.ct_dataset(pixels, PixelSpacing=[0.17, 0.17]))
    command = ["curl", "-sS", "--noproxy", "*", "--data-binary", "@-", "-H", f"{LENGTH}: 0"]
    url = f"http://127.0.0.1:{server.http_port}{INFER}"
    answer = subprocess.check_output([*command, *options, url], input=file)
    record = server.classify(file).as_numpy("RECORD").item()
    assert b'"probabilities"' in record
    assert record in answer


def test_a_body_at_the_limit_reaches_the_model(server):
    status, body = http(server.http_port, INFER, bytes(MAX_SLICE_BYTES), ONE_FILE)
    assert (status, b"in ensemble" in body, b"limit" in body) == (400, True, False)


@pytest.mark.parametrize(("headers", "limit"), [(ONE_FILE, MAX_SLICE_BYTES), ({}, MAX_HTTP_BYTES)])
def test_a_body_beyond_the_limit_is_refused_before_it_is_sent(server, headers, limit):
    connection = HTTPConnection("127.0.0.1", server.http_port, timeout=PATIENCE)
    connection.request("POST", INFER, headers=headers | {"Content-Length": limit + 1})
    response = connection.getresponse()
    assert (response.status, f"{limit >> 20} MiB" in json.load(response)["error"]) == (413, True)
    connection.close()


def test_compression_works_both_ways_within_the_limit(server):
    headers = ONE_FILE | {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
    answer = http(server.http_port, INFER, gzip.compress(picture(0)), headers)[1]
    assert server.classify(picture(0)).as_numpy("RECORD").item() in gzip.decompress(answer)
    too_large = gzip.compress(bytes(MAX_SLICE_BYTES + 1), 1)
    assert http(server.http_port, INFER, too_large, headers)[0] == 413
    assert http(server.http_port, INFER, picture(0), headers)[0] == 400


BAD_BODIES = {
    "a file without the header": (picture(0), {}),
    "nested": (b'{"x":' + b"[" * 1_000_000, {}),
    "nested data": (tensor(data="x").replace(b'"x"', b"[" * 200_000 + b"]" * 200_000), {}),
    "a vast shape": (tensor("UINT8", [64, 1 << 40], data=[]), {}),
    "a negative shape": (tensor("UINT8", [1, -2], data=[1]), {}),
    "no rows": (tensor(shape=[0, 1], data=[]), {}),
    "too many values": (tensor(data=["a"] * 1000), {}),
    "too few values": (tensor(shape=[9, 1], data=["a"]), {}),
    "no data": (tensor(), {}),
    "missing bytes": (tensor(parameters={"binary_data_size": 1 << 40}), {}),
    "a length past the end": (b"{}", {LENGTH: "9"}),
    "a length that is no number": (b"{}", {LENGTH: "two"}),
    "empty": (b"", {}),
}


@pytest.mark.parametrize("kind", BAD_BODIES)
def test_a_bad_body_gets_a_reason(server, kind):
    status, body = http(server.http_port, INFER, *BAD_BODIES[kind])
    assert (status in (400, 500), list(json.loads(body))) == (True, ["error"])


def test_a_file_sent_to_the_wrong_place_is_refused(server):
    file = np.random.default_rng(0).bytes(9_000_000)
    assert http(server.metrics_port, INFER, file, ONE_FILE)[0] == 405
    assert http(server.http_port, "/", file, ONE_FILE)[0] in (400, 404)
