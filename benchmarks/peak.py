"""One core's arithmetic limit, and how much arithmetic the fused engine does."""

import ctypes
import math
import subprocess
import time
from pathlib import Path

from covidnets.engines.cpu_network import STEM_SIDE, WINOGRAD_POINTS, Kind
from covidnets.engines.fused_cpu import variants

_FLAGS = {
    "avx512": ["-DLANES=16", "-mfma", "-mavx512f", "-mavx512vnni"],
    "avx2": ["-DLANES=8", "-mfma", "-mavx2"],
    "portable": ["-DLANES=4"],
}


def measure_peaks(folder):
    """Multiply-adds a second in FP32 and in int16, with the engine's own instruction set."""
    source, library = Path(__file__).with_suffix(".cpp"), folder / "peak.so"
    flags = ["-std=c++20", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", *_FLAGS[variants()[0]]]
    include = source.parents[1] / "kernels"
    subprocess.run(["c++", *flags, f"-I{include}", source, "-o", library], check=True)

    def rate(loop):
        loop.restype = ctypes.c_double
        start = time.perf_counter()
        return loop(500_000) / (time.perf_counter() - start)

    loops = ctypes.CDLL(str(library))
    return {name: max(rate(loops[name]) for _ in range(100)) for name in ("fp32", "int16")}


def int16_multiply_adds(network):
    """What the engine's products compute for one slice. Transforms and scaling are not counted."""
    total = 0
    for step in network.steps[:-1]:
        height, width, _ = network.buffers[step.target.buffer]
        rows, depth = height * width, step.size**2 * step.source.channels
        if step.kind == Kind.STEM:
            rows, depth = 4 * rows, STEM_SIDE**2
        elif step.kind == Kind.WINOGRAD:
            rows = math.ceil(height / 4) * math.ceil(width / 4) * WINOGRAD_POINTS[step.stride]
            depth = step.source.channels
        total += rows * depth * step.target.channels
    return total
