"""Our server against a conventional deployment in the same Triton."""

from functools import partial
from statistics import median

import numpy as np
import pytest

from benchmarks import peers
from benchmarks.conventional import conventional_server
from benchmarks.load import dicom_slices, drive, over_grpc, over_http, pictures
from benchmarks.race import Entrant, fastest, race
from benchmarks.stopwatch import replayed, report
from covidnets.export.to_onnx import reference_outputs
from covidnets.networks.checkpoint import load_ensemble
from covidnets.server.cores import available_cores
from covidnets.weights import SHIPPED
from tests.models import canvases_of

ROUNDS = 5
# Files, requests in each round, and concurrency. The study's rounds add up to 300 slices.
LOADS = {
    "one PNG": (pictures, 12, 1),
    "concurrency 8": (pictures, 48, 8),
    "300-slice study": (dicom_slices, 60, 8),
}


@pytest.fixture(scope="module")
def conventional(tmp_path_factory):
    folder, threads = (
        tmp_path_factory.mktemp("conventional"),
        max(1, available_cores() // len(SHIPPED)),
    )
    networks = {}
    for checkpoint in load_ensemble(SHIPPED):
        name, canvases = (
            checkpoint.network.architecture,
            canvases_of(pictures()[:2], checkpoint.canvas),
        )
        peers.plain_onnx(checkpoint.network, checkpoint.canvas, path := folder / f"{name}.onnx")
        settings = [
            ("onnxruntime", None),
            *(("openvino", each) for each in peers.openvino_precisions()),
        ]
        entrants = [
            Entrant(side, setting, [getattr(peers, f"{side}_runner")(path, setting, peers.rgb)])
            for side, precision in settings
            for setting in [peers.Setting(1, threads, 1, precision)]
        ]
        best = fastest(
            race(entrants, canvases, [reference_outputs(checkpoint.network, canvases)], threads)
        )
        networks[name] = {
            "path": path,
            "runtime": best.side,
            "threads": threads,
            "precision": best.setting.precision,
        }
    with conventional_server(folder, networks) as running:
        yield running


@replayed
@pytest.mark.parametrize("protocol", [over_grpc, over_http], ids=["gRPC", "HTTP"])
@pytest.mark.parametrize("load", LOADS)
def test_against_a_conventional_deployment(
    benchmark, request, server, conventional, load, protocol
):
    files, count, concurrency = LOADS[load]
    sides = [partial(protocol, each) for each in (server, conventional)]
    with sides[0]() as ours, sides[1]() as theirs:
        theirs(files()[0])
        assert np.abs(ours(pictures()[0]) - theirs(pictures()[0])).max() < 0.01
    rounds = [[drive(side, files(), count, concurrency) for side in sides] for _ in range(ROUNDS)]
    ours, theirs = (
        [median(each) if concurrency == 1 else total / count for each, total in side]
        for side in zip(*rounds, strict=True)
    )
    figures = {"load": load, "protocol": request.node.callspec.id.rpartition("-")[2]}
    report(
        benchmark,
        ours,
        "through Triton",
        ours_ms=1e3 * median(ours),
        peer_ms=1e3 * median(theirs),
        **figures,
    )
