"""What the GPU benchmarks and the tuner share: the networks, their inputs and a clock."""

import time
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np
import onnx
import torch

from covidnets.engines import cuda, nvidia
from covidnets.engines.fused_gpu.tiles import shipped_tiles
from covidnets.engines.plan import compile_plan
from covidnets.export.gate import Reference
from covidnets.export.to_onnx import to_onnx
from covidnets.networks.architectures import Network
from covidnets.networks.checkpoint import Checkpoint
from covidnets.weights import SHIPPED

# Enough launches in a graph to hide the cost of starting it and waiting for it.
REPEATS, ROUNDS = 30, 3


@dataclass(frozen=True)
class Member:
    network: Network
    model: onnx.ModelProto
    reference: Reference

    def canvases(self, batch):
        """The gate's, over and over. Zeros would run faster than scans do."""
        return np.resize(self.reference.canvases, (batch, *self.reference.canvases.shape[1:]))

    def tensors(self, batch):
        """Canvases, then room for the outputs, on the GPU."""
        arrays = self.reference.canvases, *self.reference.outputs.tensors.values()
        tensors = cuda.allocate([values.shape[1:] for values in arrays], batch)
        tensors[0].copy_(torch.from_numpy(self.canvases(batch)))
        return tensors

    def schedule(self):
        from covidnets.engines.fused_gpu.schedule import Schedule

        return Schedule(compile_plan(self.model), cuda.DEVICE, shipped_tiles(nvidia.architecture()))


@cache
def ensemble():
    members = []
    for checkpoint in map(Checkpoint.load, SHIPPED):
        model = to_onnx(checkpoint.network, checkpoint.canvas)
        members.append(Member(checkpoint.network, model, Reference.attached_to(model)))
    return members


def replayer(calls):
    """A function that replays the calls as one CUDA graph, and waits for it."""
    stream = torch.cuda.Stream()
    replay = cuda.capture(lambda: [call() for call in calls], stream)

    def run():
        with torch.cuda.stream(stream):
            replay()
        stream.synchronize()

    # A graph holds addresses, so something must hold the tensors.
    run.calls = calls
    return run


def seconds(call):
    """The median time of one call among many in a row."""
    run, times = replayer([call] * REPEATS), []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times[1:]) / REPEATS
