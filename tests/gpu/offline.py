"""Compiling the kernels for a GPU that is not there."""

import re
import subprocess
import tempfile
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget


class Compiled(NamedTuple):
    registers: int  # of each thread
    spilled: int  # bytes of stack, in each thread
    shared: int  # bytes
    ptx: str


class _Driver:
    """All that Triton asks of a driver until it launches."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        # Triton keeps its kernels by device, and this is no real device's key.
        return f"offline {self.capability}"

    def get_current_stream(self, device):
        return 0


def compiled(call, architecture):
    """Arguments go through Triton's own specialisation, so the code is what a GPU would get."""
    with patch.object(triton.runtime.driver, "_active", _Driver(int(architecture[3:]))):
        return _resources(call.kernel.warmup(grid=call.grid, **call.arguments))


@cache
def _resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    return Compiled(registers, stack, kernel.metadata.shared, kernel.asm["ptx"])
