"""Dividing the machine's cores between the networks and preprocessing."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from covidnets.engine_kinds import ENGINES
from covidnets.protocol import ModelInfo

# One slice has little work for more threads than this, so further cores go to further instances.
_USEFUL_THREADS = 4
# Preparing a slice costs about as much as a network spends on this many pixels of canvas.
_PREPARATION_PIXELS = 20_000
_LARGEST_PREPARATION_SHARE = 0.4
# Compressed DICOM files take longer, and a preprocessor without work costs only memory.
_SPARE_PREPROCESSORS = 1.3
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
    if ENGINES[model.engine].gpu:
        # On a GPU, decoding is the limit.
        return Shares(max(1, cores - _GPU_RESERVE), 1, 1)
    pixels = len(model.members) * math.prod(model.canvas)
    share = min(_PREPARATION_PIXELS / (_PREPARATION_PIXELS + pixels), _LARGEST_PREPARATION_SHARE)
    # Equal shares, though networks differ: the other steps run where the quicker one leaves
    # room, and more threads than cores would only push each other out of the caches.
    each = max(1, (cores - int(share * cores)) // len(model.members))
    instances = max(1, each // _USEFUL_THREADS)
    return Shares(max(1, round(_SPARE_PREPROCESSORS * share * cores)), instances, each // instances)
