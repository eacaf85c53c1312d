"""The fused CPU engine against OpenVINO, ONNX Runtime and PyTorch, interleaved in one race."""

import os
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from benchmarks import peers
from benchmarks.peak import int16_multiply_adds, measure_peaks
from benchmarks.race import BATCH, Entrant, confined_to, fastest, race
from benchmarks.stopwatch import replayed, report
from covidnets.engines import Outputs
from covidnets.engines.cpu_network import PackedNetwork
from covidnets.engines.fused_cpu import FusedCpu, variants
from covidnets.engines.plan import compile_plan
from covidnets.export.fused_cpu import lower
from covidnets.export.to_onnx import reference_outputs, rewritten
from covidnets.imaging.canvas import CanvasSize, fit
from covidnets.imaging.phantom import draw_phantom
from covidnets.networks.architectures import ARCHITECTURES, Network
from covidnets.networks.checkpoint import Checkpoint
from covidnets.training.pretrained import parent_weights, transfer
from covidnets.weights import SHIPPED

ENSEMBLE = tuple(path.stem for path in SHIPPED)
ROWS = {
    "ensemble": (ENSEMBLE, CanvasSize()),
    **{name: ((name,), CanvasSize()) for name in ARCHITECTURES},
    # No block size or other choice in the kernels may be made by timing this canvas.
    "ensemble-301x277": (ENSEMBLE, CanvasSize(301, 277)),
}
FUSED, RIVALS = "fused-cpu", ("openvino", "onnxruntime")
# These explain the ensemble's figure. On every row they would double the time that this takes.
EXTRAS = ("pytorch", "openvino-rewritten", "onnxruntime-rewritten")
# All cores come first, since OpenVINO remembers how many it saw when it was first used.
CORES = sorted({len(os.sched_getaffinity(0)), 1}, reverse=True)


def sides_of(row):
    return (FUSED, *RIVALS, *(EXTRAS if row == "ensemble" else ()))


@dataclass(frozen=True)
class Member:
    network: Network
    plain: Path
    rewritten: Path
    network: PackedNetwork
    reference: Outputs


@cache
def canvases_of(canvas):
    if folder := os.environ.get("COVIDNETS_TEST_DATA"):
        paths = sorted(Path(folder, "as-published").rglob("*.png"))
        slices = [np.asarray(Image.open(path).convert("L")) for path in paths]
    else:
        slices = [draw_phantom(seed) for seed in range(8)]
    return np.stack([fit(grey, canvas)[0] for grey in slices])


@cache
def member_of(architecture, canvas, folder):
    if architecture in ENSEMBLE:
        network = Checkpoint.load(SHIPPED[ENSEMBLE.index(architecture)]).network
    else:
        torch.manual_seed(0)
        network = Network(architecture, 3).eval()
        transfer(network, parent_weights(architecture))
    plain, ours = (folder / f"{architecture}-{canvas.height}-{kind}.onnx" for kind in "ab")
    peers.plain_onnx(network, canvas, plain)
    onnx.save(model := rewritten(network, canvas), ours)
    reference = reference_outputs(network, canvases_of(canvas)[:BATCH])
    return Member(network, plain, ours, lower(compile_plan(model)), reference)


def runner_of(side, member, setting, side_by_side):
    if side == FUSED:
        engine = FusedCpu(member.network, setting.threads)
        return peers.Runner(np.asarray, lambda canvases: engine.run(canvases).logits)
    if side == "pytorch":
        return peers.pytorch_runner(member.network, setting)
    path, prepare = (member.plain, peers.rgb) if side in RIVALS else (member.rewritten, np.asarray)
    if side.startswith("openvino"):
        # Two pinned networks would be given the same cores.
        return peers.openvino_runner(path, setting, prepare, pinned=not side_by_side)
    return peers.onnxruntime_runner(path, setting, prepare)


def entrants_of(side, members, cores):
    # The fused engine has no streams: it gives each thread its own slices of a batch.
    shapes = {(1, cores, 1), (1, cores, cores), (1, cores, cores * BATCH)}
    if side != FUSED:
        shapes = {(s, cores // s, batch) for s in (1, cores) for batch in (1, BATCH)}
    choices = [(shape, False) for shape in sorted(shapes)]
    if 1 < len(members) <= cores:
        choices.append(((1, cores // len(members), 1), True))
    for precision in peers.openvino_precisions() if side.startswith("openvino") else [None]:
        for shape, side_by_side in choices:
            setting = peers.Setting(*shape, precision)
            runners = [runner_of(side, member, setting, side_by_side) for member in members]
            yield Entrant(side, setting, runners, side_by_side)


@cache
def winners_of(row, cores, folder):
    """The best entrant for each mode and side."""
    architectures, canvas = ROWS[row]
    members = [member_of(name, canvas, folder) for name in architectures]
    with confined_to(cores):
        entrants = [e for side in sides_of(row) for e in entrants_of(side, members, cores)]
        entrants = race(entrants, canvases_of(canvas), [m.reference for m in members], cores)
    winners = {}
    for side in sides_of(row):
        own = [entrant for entrant in entrants if entrant.side == side]
        winners["latency", side] = fastest(entrant for entrant in own if entrant.one_slice)
        winners["throughput", side] = fastest(own)
    for entrant in entrants:
        entrant.runners.clear()
    return winners


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture(scope="module")
def peaks(folder):
    return measure_peaks(folder)


@replayed
@pytest.mark.parametrize(
    ("cores", "row", "mode", "side"),
    [
        (cores, row, mode, side)
        for cores in CORES
        for row in ROWS
        for mode in ("latency", "throughput")
        for side in sides_of(row)
    ],
)
def test_engine(benchmark, folder, peaks, cores, row, mode, side):
    winners = winners_of(row, cores, folder)
    winner = winners[mode, side]
    seconds, setting = median(winner.seconds), winner.setting
    benchmark.extra_info |= {
        "row": row,
        "mode": mode,
        "cores": cores,
        "side": side,
        "ms_per_slice": 1e3 * seconds,
        "ms_per_call": 1e3 * seconds * setting.streams * setting.batch,
        "slices_per_s": 1 / seconds,
        "speedup": median(fastest(winners[mode, rival] for rival in RIVALS).seconds) / seconds,
        "setting": asdict(setting) | {"side_by_side": winner.side_by_side},
        "slices": "real" if os.environ.get("COVIDNETS_TEST_DATA") else "phantoms",
    }
    if side == FUSED:
        architectures, canvas = ROWS[row]
        work = sum(int16_multiply_adds(member_of(n, canvas, folder).network) for n in architectures)
        benchmark.extra_info |= {
            "variant": variants()[0],
            "int16_gmacs_per_slice": work / 1e9,
            "share_of_int16_peak": work / seconds / (cores * peaks["int16"]),
            **{f"{name}_peak_gmacs_per_s": rate / 1e9 for name, rate in peaks.items()},
        }
    report(benchmark, winner.seconds, f"{row}: {mode} on {cores} of {CORES[0]} cores")
