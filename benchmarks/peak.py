"""One core's arithmetic limit, and how much arithmetic the fused engine does."""

import ctypes
import math
import subprocess
import timeit
from pathlib import Path

from covidnets.engines.cpu_network import STEM_SIDE, WINOGRAD_POINTS, Kind
from covidnets.engines.fused_cpu import variants

_FLAGS = {
    "avx512": ["-DLANES=16", "-mfma", "-mavx512bw", "-mavx512vnni"],
    "avx2": ["-DLANES=8", "-mfma", "-mavx2"],
}


def measure_peak(folder):
    """Multiply-adds a second in int16, with the engine's own instruction set."""
    source, library = Path(__file__).with_suffix(".cpp"), folder / "peak.so"
    flags = [
        "-std=c++20",
        "-O2",
        "-ffp-contract=fast",
        "-shared",
        "-fPIC",
        *_FLAGS.get(variants()[0], ["-DLANES=4"]),
    ]
    include = source.parents[1] / "kernels"
    subprocess.run(["c++", *flags, f"-I{include}", source, "-o", library], check=True)

    loop = ctypes.CDLL(str(library)).int16
    loop.restype = ctypes.c_double
    return loop(500_000) / min(timeit.repeat(lambda: loop(500_000), number=1, repeat=100))


def int16_multiply_adds(network):
    """What the engine's products compute for one slice. Transforms and scaling are not counted."""
    total = 0
    for call in network.calls[:-1]:
        height, width, _ = network.buffers[call.target.buffer]
        rows, depth = height * width, call.size**2 * call.source.channels
        if call.kind == Kind.STEM:
            rows, depth = 4 * rows, STEM_SIDE**2
        elif call.kind == Kind.WINOGRAD:
            rows = math.ceil(height / 4) * math.ceil(width / 4) * WINOGRAD_POINTS[call.stride]
            depth = call.source.channels
        total += rows * depth * call.target.channels
    return total
