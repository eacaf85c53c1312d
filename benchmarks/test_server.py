"""Our server against a conventional deployment in the same Triton, and against our bare engine."""

import time
from concurrent.futures import ThreadPoolExecutor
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
from covidnets.repository import Repository
from covidnets.server.cores import available_cores
from covidnets.weights import SHIPPED
from tests.models import canvases_of
from tests.soak import memory_mb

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


@replayed
def test_against_the_bare_engine(benchmark, server, repository):
    version = Repository(repository).current()
    engines = [
        version.load_engine(member.name, available_cores()) for member in version.model.members
    ]
    canvases = canvases_of(pictures(), load_ensemble(SHIPPED)[0].canvas)
    served, bare = [], []
    for _ in range(ROUNDS):
        served.append(drive(partial(over_grpc, server), pictures(), 96, 8)[1] / 96)
        started = time.perf_counter()
        for engine in engines:
            engine.run(canvases)
        bare.append((time.perf_counter() - started) / len(canvases))
    figures = {"throughput through Triton, % of the engine's": 100 * median(bare) / median(served)}
    report(benchmark, served, "figures", figures=figures)


@replayed
def test_memory_and_idling(benchmark, server):
    with ThreadPoolExecutor() as pool:
        load = pool.submit(drive, partial(over_grpc, server), pictures() + dicom_slices(), 200, 16)
        samples = []
        while not load.done():
            samples.append(
                (memory_mb(server), sum(each.memory_info().rss for each in server.family()) / 2**20)
            )
            time.sleep(0.5)
    mapped = {each.path for process in server.family() for each in process.memory_maps()}
    assert not [path for path in mapped if "libtorch" in path] or "fused-cpu" not in server.log

    def cpu_seconds():
        return sum(sum(each.cpu_times()[:2]) for each in server.family())

    before = cpu_seconds()
    time.sleep(5)
    figures = {
        "server memory under load, MB (PSS)": max(samples)[0],
        "server memory under load, MB (sum of RSS)": max(rss for _, rss in samples),
        "idle server, % of one core": 100 * (cpu_seconds() - before) / 5,
    }
    report(benchmark, load.result()[0], "figures", figures=figures)
