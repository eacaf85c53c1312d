"""Compiles every launch of the shipped networks, with the shipped tiles, for real GPUs."""

import pytest

pytest.importorskip("triton")

from covidnets.engines import cuda
from covidnets.engines.fused_gpu.schedule import Schedule
from covidnets.engines.fused_gpu.tiles import shipped_tiles
from covidnets.engines.plan import compile_plan
from tests.gpu import offline

REGISTER_FILE = 65536
# The target, and the shared memory that one block may have. The default tiles are for any GPU:
# sm_86 and sm_89 run the same instructions as sm_80, with the least memory.
HARDWARE = {
    "default": ("sm_80", 99 * 1024),
    "sm_80": ("sm_80", 163 * 1024),
    "sm_90": ("sm_90", 227 * 1024),
}


@pytest.mark.parametrize("batch", [1, cuda.CHUNK])
@pytest.mark.parametrize("settings", HARDWARE)
def test_kernels_fit_the_hardware(full_model, pretend_gpu, settings, batch):
    architecture, shared_memory = HARDWARE[settings]
    schedule = Schedule(compile_plan(full_model), "cpu", shipped_tiles(settings))
    workspace, tensors = schedule.workspace(batch), cuda.allocate(schedule.shapes, batch)
    for launch in schedule.launches:
        tile, name = schedule.tile(launch, batch), schedule.name(launch)
        kernel = offline.compiled(schedule.bind(launch, tile, workspace, tensors), architecture)
        assert kernel.shared <= shared_memory, name
        assert kernel.registers * 32 * tile.warps <= REGISTER_FILE, name
        assert kernel.spilled == 0, name
        # On tensor cores, fed by 16-byte copies that run ahead of them.
        assert "mma" in kernel.ptx, name
        assert tile.stages == 1 or "cp.async.cg" in kernel.ptx, name
