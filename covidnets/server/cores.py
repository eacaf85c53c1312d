"""Dividing the machine's cores between the networks and preprocessing."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from covidnets.protocol import ModelInfo

# One slice has little work for more threads than this, so further cores go to further instances.
_USEFUL_THREADS = 4
# Preparing a slice costs about a twelfth of classifying it on a CPU.
_CORES_PER_PREPROCESSOR = 12
# Triton's own threads and each GPU's feeding process need these.
_GPU_RESERVE = 4
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


@dataclass(frozen=True)
class Shares:
    preprocessors: int
    instances: int
    threads: int


def available_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores this process may use, within a container's quota (cgroup v2 or v1)."""
    cores = len(os.sched_getaffinity(0))
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return max(1, min(cores, quota // period))
    return cores


def share_cores(model: ModelInfo, cores: int | None = None) -> Shares:
    cores = cores or available_cores()
    if model.engine != "fused-cpu":
        # On a GPU, decoding is the limit.
        return Shares(max(1, cores - _GPU_RESERVE), 1, 1)
    preprocessors = cores // _CORES_PER_PREPROCESSOR
    each = max(1, (cores - preprocessors) // len(model.members))
    instances = max(1, each // _USEFUL_THREADS)
    return Shares(max(1, preprocessors), instances, each // instances)
