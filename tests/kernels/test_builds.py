"""The kernels' cases again, under the sanitizers and on emulated processors."""

import platform
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from covidnets.engines.cpu_memory import place
from covidnets.engines.fused_cpu import variants
from covidnets.export.fused_cpu import lower
from tests.kernels.plans import CASES, INT8_CASES, assert_matches_pytorch, canvases_for


@dataclass(frozen=True)
class Build:
    flags: str
    options: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # programs and headers


SANITIZED = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
BUILDS = {
    "sanitized": Build(SANITIZED),
    "thread-sanitized": Build("-O1 -fsanitize=thread"),
    "simde": Build(SANITIZED, ("-DEMULATE_AVX512=ON",), ("/usr/include/simde/x86/avx512.h",)),
    "x86": Build("-O3", needs=("qemu-x86_64",)),
    "arm": Build(
        "-O3 -static",
        (
            "-DCMAKE_SYSTEM_NAME=Linux",
            "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
            "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        ),
        ("aarch64-linux-gnu-g++", "qemu-aarch64"),
    ),
}
# The build, what starts it, the variant asked for, and the one that must then run.
RUNS = [("sanitized", (), variant, variant) for variant in variants()]
RUNS.append(("thread-sanitized", (), "best", variants()[0]))
if platform.machine() == "x86_64":
    RUNS += [
        ("simde", (), "avx512", "avx512"),
        ("x86", ("qemu-x86_64", "-cpu", "qemu64"), "best", "portable"),
        ("x86", ("qemu-x86_64", "-cpu", "Haswell"), "best", "avx2"),
        ("arm", ("qemu-aarch64", "-cpu", "cortex-a53"), "best", "portable"),
        ("arm", ("qemu-aarch64", "-cpu", "cortex-a76"), "best", "dotprod"),
    ]


@cache
def driver(name, parent):
    build = BUILDS[name]
    for needed in ("cmake", *build.needs):
        if not shutil.which(needed) and not Path(needed).exists():
            pytest.skip(f"the {name} build needs {needed}")
    folder = parent / name
    options = [f"-DCMAKE_CXX_FLAGS={build.flags}", *build.options]
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "4"], check=True)
    return folder / "driver"


@cache
def lowered(case, int8):
    plan = CASES[case]()
    return plan, lower(plan, int8)


@pytest.mark.parametrize(
    ("case", "int8"), [(case, False) for case in CASES] + [(case, True) for case in INT8_CASES]
)
@pytest.mark.parametrize(
    ("build", "emulator", "asked", "expected"), RUNS, ids=[f"{run[0]}-{run[3]}" for run in RUNS]
)
def test_build_matches_pytorch(
    tmp_path_factory, tmp_path, build, emulator, asked, expected, case, int8
):
    plan, network = lowered(case, int8)
    canvases = canvases_for(plan)
    calls, arena_floats = place(network)
    for name, values in {
        "calls": calls,
        "parameters": network.parameters,
        "canvases": canvases,
    }.items():
        values.tofile(tmp_path / name)
    executable = driver(build, tmp_path_factory.getbasetemp())
    command = [*emulator, executable, tmp_path, asked, "3", str(arena_floats)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
    outputs = (np.fromfile(tmp_path / name, np.float32) for name in ("features", "maps"))
    assert_matches_pytorch(plan, canvases, *outputs, int8)
