"""The whole service, from files to JSON, against the bare engines; and its memory."""

import json
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import pytest

from benchmarks import peers
from benchmarks.load import WRITERS, dicom_slices, drive, over_grpc, pictures
from benchmarks.stopwatch import replayed, report
from covidnets.commands.main import main
from covidnets.engines import load_member
from covidnets.networks.checkpoint import load_ensemble
from covidnets.repository import Repository
from covidnets.server.cores import available_cores
from covidnets.weights import MODELS, checkpoints_in
from tests.models import canvases_of
from tests.servers import Server, run
from tests.soak import memory_mb

# From files to JSON: the slices of each input, and how often it takes its turn.
SLICES, TURNS = 384, 3


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return {name: write(folder / write.__name__, SLICES) for name, write in WRITERS.items()}


@pytest.fixture(scope="module")
def served_ms():
    """Each model's times so far, by kind of input."""
    return {}


def bare_sides(version, checkpoints, folder):
    """Our engines, then OpenVINO FP32 in two settings: functions that give seconds a slice."""
    cores, members = available_cores(), load_ensemble(checkpoints)
    canvases = np.resize(
        canvases_of(pictures(), members[0].canvas), (8 * cores, *version.model.canvas)
    )

    def timed(networks, batches, streams):
        with ThreadPoolExecutor(streams) as pool:
            started = time.perf_counter()
            for network in networks:
                list(pool.map(network, batches))
            return (time.perf_counter() - started) / len(canvases)

    engines = [load_member(version, member.name, cores).run for member in version.model.members]
    sides = [partial(timed, engines, [canvases], 1)]
    paths = [folder / f"{index}.onnx" for index in range(len(members))]
    for member, path in zip(members, paths, strict=True):
        peers.plain_onnx(member.network, member.canvas, path)
    for streams in {1, cores}:
        setting = peers.Setting(streams, cores // streams, 1, "f32")
        networks = [peers.openvino_runner(path, setting, peers.rgb).logits for path in paths]
        sides.append(partial(timed, networks, peers.rgb(canvases)[:, None], streams))
    return sides


def cpu_seconds(server):
    """By model, with Triton and its supervisor as one more."""
    seconds = Counter()
    for process in server.processes():
        model = re.search(r"/models/(\w+)/", " ".join(process.cmdline()))
        seconds[model[1] if model else "Triton"] += sum(process.cpu_times()[:2])
    return seconds


def predict(server, path, capsys):
    """`covidnets predict`, less the start of Python. Wall and CPU seconds, for all the slices."""
    before, own, started = cpu_seconds(server), time.process_time(), time.perf_counter()
    assert main(["predict", str(path), "--url", server.url, "--format=json"]) == 0
    seconds, own = time.perf_counter() - started, time.process_time() - own
    # A skipped slice would cost no inference.
    assert sum("label" in each for each in json.loads(capsys.readouterr().out)["slices"]) == SLICES
    return seconds, cpu_seconds(server) - before + Counter(client=own)


@replayed
@pytest.mark.parametrize("model", MODELS)
def test_files_to_json_against_the_bare_engines(
    benchmark, inputs, served_ms, tmp_path, capsys, model
):
    root = tmp_path / "repository"
    exported = run("export", f"--model={model}", "--engine=fused-cpu", "--repository", root)
    assert exported.returncode == 0, exported.stderr
    sides = bare_sides(Repository(root).current(), checkpoints_in(MODELS[model]), tmp_path)
    bare = []
    seconds, cpu = {name: [] for name in inputs}, {name: Counter() for name in inputs}
    with Server(root) as server:
        server.classify(*pictures(), *dicom_slices())
        for name in list(inputs) * TURNS:
            bare.append([side() for side in sides])
            wall, spent = predict(server, inputs[name], capsys)
            seconds[name].append(wall / SLICES)
            cpu[name] += spent

    engine, *settings = 1e3 * np.median(bare, axis=0)
    openvino = min(settings)
    figures = {"bare engine, ms a slice": engine, "bare OpenVINO FP32, ms a slice": openvino}
    served_ms[model] = {name: 1e3 * median(each) for name, each in seconds.items()}
    for name, served in served_ms[model].items():
        figures |= {
            f"{name} to JSON, ms a slice": served,
            f"{name}, % of the engine's speed": 100 * engine / served,
            f"{name}, times the speed of bare OpenVINO FP32": openvino / served,
        }
        for other in served_ms.keys() - {model}:
            figures[f"{name}, times the speed of the {other}"] = served_ms[other][name] / served
        for part, spent in sorted(cpu[name].items()):
            figures[f"{name}, CPU ms a slice in {part}"] = 1e3 * spent / (TURNS * SLICES)
    figures = {f"{model}: {name}": value for name, value in figures.items()}
    with capsys.disabled():
        print("", *(f"{value:8.2f}  {name}" for name, value in figures.items()), sep="\n")
    report(benchmark, seconds["pictures"], "figures", figures=figures)


@replayed
def test_memory_and_idling(benchmark, server):
    with ThreadPoolExecutor() as pool:
        load = pool.submit(drive, partial(over_grpc, server), pictures() + dicom_slices(), 200, 16)
        samples = []
        while not load.done():
            samples.append(
                (
                    memory_mb(server),
                    sum(each.memory_info().rss for each in server.processes()) / 2**20,
                )
            )
            time.sleep(0.5)
    mapped = {each.path for process in server.family() for each in process.memory_maps()}
    assert not [path for path in mapped if "libtorch" in path] or "fused-cpu" not in server.log

    before = cpu_seconds(server).total()
    time.sleep(5)
    figures = {
        "server memory under load, MB (PSS)": max(samples)[0],
        "server memory under load, MB (sum of RSS)": max(rss for _, rss in samples),
        "idle server, % of one core": 100 * (cpu_seconds(server).total() - before) / 5,
    }
    report(benchmark, load.result()[0], "figures", figures=figures)
