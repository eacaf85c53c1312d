"""A stand-in for CUDA's streams and graphs, so that the code round the kernels runs on a CPU."""

from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from benchmarks.gpu import costs, harness, tables, test_speed, tune
from covidnets.engines import cuda, nvidia
from covidnets.export.engines import build_and_gate
from covidnets.export.gate import Reference
from covidnets.export.to_onnx import to_onnx
from covidnets.imaging.canvas import CanvasSize

TINY_CANVAS = CanvasSize(14, 19)


class Stream:
    """Replayed work runs as late as CUDA allows, so reading a result too early gets a wrong one."""

    cuda_stream = 7

    def __init__(self):
        self.pending = []

    def synchronize(self):
        while self.pending:
            self.pending.pop(0)()


@contextmanager
def pretend_gpu(architecture="sm_90"):
    current = [Stream()]

    @contextmanager
    def on(stream):
        current.append(stream)
        try:
            yield
        finally:
            current.pop()

    def capture(enqueue, stream):
        return lambda: current[-1].pending.append(enqueue)

    replacements = {
        cuda: {"DEVICE": "cpu", "capture": capture},
        nvidia: {"unavailable": lambda *_: None, "architecture": lambda: architecture},
        torch.cuda: {
            "Stream": Stream,
            "stream": on,
            "current_stream": lambda: current[-1],
            "synchronize": lambda: None,
            "get_device_name": lambda: "a CPU that pretends",
        },
    }
    with ExitStack() as stack:
        for module, attributes in replacements.items():
            stack.enter_context(patch.multiple(module, **attributes))
        yield


def tiny_network():
    """A stem, one bottleneck and a head: quick even in the interpreter."""
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 32, 7, 2, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    shortcut = nn.Sequential(nn.Conv2d(32, 128, 1, bias=False), nn.BatchNorm2d(128))
    network = nn.Module()
    network.trunk = nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1), Bottleneck(32, 32, 1, shortcut))
    network.classifier, network.architecture = nn.Linear(128, 3), "tiny"
    network.opacity = nn.Linear(128, 1)
    return network.eval()


def tiny_model():
    return to_onnx(tiny_network(), TINY_CANVAS)


def export_fused(path):
    """For the interpreter's process. The gate's five canvases take three chunks of up to three."""
    with pretend_gpu(), patch.object(cuda, "CHUNK", 3):
        return build_and_gate("fused-gpu", tiny_model(), path)


def tiny_member():
    model = tiny_model()
    return harness.Member(tiny_network(), model, Reference.attached_to(model))


def tune_tiny(path):
    """For the interpreter's process, with a clock that likes 32 pixels and three stages."""

    def seconds(call):
        return abs(call.arguments["BLOCK_M"] - 32) + abs(call.arguments["num_stages"] - 3) + 1

    def only_two_moves(tile):
        return [tile._replace(pixels=32), tile._replace(stages=3)]

    with (
        pretend_gpu("sm_89"),
        patch.object(cuda, "CHUNK", 5),
        patch.object(harness, "seconds", seconds),
        patch.object(tune, "neighbours", only_two_moves),
    ):
        tune.tune([tiny_member()], path)


def benchmark_tiny(folder):
    """For the interpreter's process: the speed benchmarks, each timed once, and their tables."""
    results = []

    def benchmark():
        results.append({})
        stats = SimpleNamespace(stats=SimpleNamespace(median=0.001))
        return SimpleNamespace(pedantic=lambda run, **_: run(), stats=stats, extra_info=results[-1])

    members = [tiny_member()]
    with (
        pretend_gpu(),
        patch.object(cuda, "CHUNK", 3),
        patch.multiple(harness, ensemble=lambda: members, REPEATS=1, ROUNDS=1),
        patch.object(costs, "ceilings", partial(costs.ceilings, 32)),
    ):
        for side in ("fused-gpu", "pytorch"):
            test_speed.test_race(benchmark(), folder, side, 1)
        test_speed.test_from_host_memory(benchmark(), folder, "fused-gpu", 1)
        test_speed.test_kernels(benchmark(), 1)
    return tables.render(results)
