"""Our CPU engines against OpenVINO and ONNX Runtime: their speed, and what it costs in answers."""

import os
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import median

import cpuinfo
import numpy as np
import pytest
import torch

from benchmarks import peers
from benchmarks.peak import int16_multiply_adds, measure_peak
from benchmarks.race import BATCH, Entrant, confined_to, fastest, take_turns
from benchmarks.slices import labelled_canvases
from benchmarks.stopwatch import replayed, report
from covidnets.engines.cpu_network import PackedNetwork
from covidnets.engines.fused_cpu import FusedCpu, variants
from covidnets.engines.plan import compile_plan
from covidnets.export.fused_cpu import lower
from covidnets.export.to_onnx import reference_outputs, rewritten
from covidnets.networks.checkpoint import load_ensemble
from covidnets.probability import softmax
from covidnets.weights import MODELS, checkpoints_in

SCORED = 400
# NNCF's own default.
CALIBRATING = 300
OURS, INT8 = ("fused-cpu", "fused-cpu-int8"), "OpenVINO INT8"
_NAMES = {"f32": "FP32", "bf16": "BF16", "f16": "FP16"}
FLOATS = {f"OpenVINO {_NAMES[each]}": each for each in peers.openvino_precisions()}
SIDES = (*OURS, *FLOATS, INT8, "ONNX Runtime")
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Member:
    """One network, in each form that a side runs."""

    plain: Path
    quantised: Path
    packed: dict[str, PackedNetwork]


def member_of(checkpoint, stem):
    plain, quantised = stem.with_suffix(".onnx"), stem.with_suffix(".xml")
    peers.plain_onnx(checkpoint.network, checkpoint.canvas, plain)
    calibrating, _ = labelled_canvases(checkpoint.canvas, CALIBRATING, test=False)
    peers.quantise(plain, calibrating, quantised)
    plan = compile_plan(rewritten(checkpoint.network, checkpoint.canvas))
    return Member(plain, quantised, {side: lower(plan, side == OURS[1]) for side in OURS})


def runner_of(side, member, setting, side_by_side):
    if side in OURS:
        engine = FusedCpu(member.packed[side], setting.threads)
        return peers.Runner(np.asarray, lambda canvases: engine.run(canvases).logits)
    if side == "ONNX Runtime":
        return peers.onnxruntime_runner(member.plain, setting, peers.rgb)
    path = member.quantised if side == INT8 else member.plain
    # Two pinned networks would be given the same cores.
    return peers.openvino_runner(path, setting, peers.rgb, pinned=not side_by_side)


def entrants_of(side, members, cores):
    # Our engines have no streams: they give each thread its own slices of a batch.
    shapes = {(1, cores, 1), (1, cores, cores), (1, cores, cores * BATCH)}
    if side not in OURS:
        shapes = {(s, cores // s, batch) for s in (1, cores) for batch in (1, BATCH)}
    choices = [(shape, False) for shape in sorted(shapes)]
    if 1 < len(members) <= cores:
        choices.append(((1, cores // len(members), 1), True))
    # A quantised graph still has some layers in floats.
    for precision in FLOATS.values() if side == INT8 else [FLOATS.get(side)]:
        for shape, side_by_side in choices:
            setting = peers.Setting(*shape, precision)
            runners = [runner_of(side, member, setting, side_by_side) for member in members]
            yield Entrant(side, setting, runners, side_by_side)


def winners_on(cores, members, canvases):
    """For each side, its best entrant with one slice in flight, and its best of all."""
    with confined_to(cores):
        entrants = {side: list(entrants_of(side, members, cores)) for side in SIDES}
        take_turns([each for own in entrants.values() for each in own], canvases, cores)
    return {
        side: (fastest(each for each in own if each.one_slice), fastest(own))
        for side, own in entrants.items()
    }


@cache
def results_of(model, folder):
    """For each side, its seconds on one core and all its figures."""
    checkpoints = load_ensemble(checkpoints_in(MODELS[model]))
    members = [member_of(each, folder / f"{model}{i}") for i, each in enumerate(checkpoints)]
    canvases, labels = labelled_canvases(checkpoints[0].canvas, SCORED, test=True)
    # All cores come first, since OpenVINO remembers how many it saw when it was first used.
    together, alone = (winners_on(cores, members, canvases) for cores in (CORES, 1))
    torch.set_num_threads(CORES)
    exact = [
        np.concatenate([reference_outputs(each.network, one[None]).logits for one in canvases])
        for each in checkpoints
    ]
    exact, peak, results = softmax(exact).mean(0), measure_peak(folder), {}
    for side in SIDES:
        (latency, throughput), (_, one_core) = together[side], alone[side]
        found = softmax(throughput.logits_of_all(canvases)).mean(0)
        answers = np.array(checkpoints[0].classes)[found.argmax(1)]
        figures = {
            "one_core_ms": 1e3 * median(one_core.seconds),
            "latency_ms": 1e3 * median(latency.seconds),
            "throughput_ms": 1e3 * median(throughput.seconds),
            "throughput_setting": asdict(throughput.setting),
            "slices": len(canvases),
            "largest_error": float(np.abs(found - exact).max()),
            "labels_changed": int((found.argmax(1) != exact.argmax(1)).sum()),
            "accuracy": float((answers == labels).mean()) if labels else None,
        }
        if side == OURS[0]:
            work = sum(int16_multiply_adds(member.packed[side]) for member in members)
            figures["share_of_peak"] = work / median(one_core.seconds) / peak
        results[side] = one_core.seconds, figures
    return results


@replayed
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("model", MODELS)
def test_engine(benchmark, tmp_path_factory, model, side):
    seconds, figures = results_of(model, tmp_path_factory.getbasetemp())[side]
    report(
        benchmark, seconds, model, row=model, side=side, cores=CORES, machine=machine(), **figures
    )


@cache
def machine():
    found = cpuinfo.get_cpu_info()
    family = f"family {found.get('family')}, model {found.get('model')}"
    return f"{found.get('brand_raw')} ({family}), `{variants()[0]}` kernels; {peers.VERSIONS}"
