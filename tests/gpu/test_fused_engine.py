"""From a plan to launches and memory, and from an engine file to a running engine."""

from collections import Counter
from dataclasses import replace
from itertools import combinations
from zipfile import ZipFile

import pytest

pytest.importorskip("triton")

from covidnets import engines
from covidnets.engines.fused_gpu.launches import fuse
from covidnets.engines.fused_gpu.schedule import Schedule
from covidnets.engines.fused_gpu.tiles import shipped_tiles
from covidnets.engines.plan import compile_plan
from covidnets.errors import EngineError, ExportError
from covidnets.export import fused_gpu
from covidnets.export.to_onnx import rewritten
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.architectures import Network
from tests.gpu import plans, rehearsal

LAUNCHES = {
    "covid_resnet": {"stem": 1, "bottleneck": 6, "conv": 10, "head": 1},
    "covid_densenet": {"stem": 1, "dense": 19, "conv": 10, "head": 1},
    "resnet50": {"stem": 1, "bottleneck": 7, "conv": 28, "head": 1},
    "densenet121": {"stem": 1, "dense": 58, "conv": 7, "head": 1},
}


@pytest.mark.parametrize("architecture", LAUNCHES)
def test_every_architecture_is_fused_and_shares_only_dead_memory(architecture):
    plan = compile_plan(rewritten(Network(architecture, 3).eval(), CanvasSize(64, 64)))
    schedule = Schedule(plan, "cpu", shipped_tiles("sm_90"))
    assert Counter(launch.kernel for launch in schedule.launches) == LAUNCHES[architecture]
    steps = [id(step) for launch in schedule.launches for step in launch.steps]
    assert steps == [id(step) for step in plan.steps]

    uses = {}
    for index, launch in enumerate(schedule.launches):
        for view in launch.views.values():
            uses.setdefault(view.buffer, []).append(index)
    workspace = schedule.workspace(1)
    sharing = [
        (first, second)
        for first, second in combinations(uses, 2)
        if workspace[first].data_ptr() == workspace[second].data_ptr()
    ]
    assert sharing
    assert all(uses[first][-1] < uses[second][0] for first, second in sharing)


def test_a_result_that_something_else_reads_is_written_out():
    draft = plans.Draft(8, 8)
    inner = draft.conv(draft.stem, 64, 3, relu=True)
    x = draft.conv(inner, 64, residual=draft.stem, relu=True)
    launches = fuse(draft.plan(draft.conv(x, 64, residual=inner)), "cpu")
    assert [launch.kind for launch in launches[1:3]] == ["3x3", "1x1 residual"]


@pytest.mark.parametrize(
    ("out", "size", "options", "reason"),
    [(40, 1, {}, "channels in 32s"), (32, 3, {"norm": True}, "a 1x1 after a batch norm")],
)
def test_layers_that_no_kernel_computes_are_refused(out, size, options, reason):
    draft = plans.Draft(8, 8)
    with pytest.raises(ExportError, match=reason):
        fuse(draft.plan(draft.conv(draft.stem, out, size, **options)), "cpu")


def test_a_weight_past_fp16_is_refused():
    plan = plans.stem_and_head(8, 8)
    plan.steps[-1].weight[0, 0] = 1e5
    with pytest.raises(ExportError, match="weights that FP16 can hold"):
        fuse(plan, "cpu")


def test_batches_stay_within_the_kernels_index_range():
    plan = plans.stem_and_head(8, 8)
    large = replace(plan, buffers=(replace(plan.buffers[0], height=2048, width=2048),))
    assert Schedule(large, "cpu", shipped_tiles("sm_90")).max_batch * 2048 * 2048 * 64 < 2**31


def test_a_launchs_own_tile_comes_before_its_kinds_and_the_default(tmp_path):
    (tmp_path / "tiles.json").write_text(
        '{"default": {"large": {"1x1": [1, 0, 0, 0, 0, 0]}, "small": {"1x1": [2, 0, 0, 0, 0, 0]}},'
        ' "sm_90": {"large": {"1x1": [3, 0, 0, 0, 0, 0], "1x1 8x8": [4, 0, 0, 0, 0, 0]}}}'
    )
    asked = [("sm_86", "1x1 8x8", 32), ("sm_90", "1x1 8x8", 1), ("sm_90", "1x1 4x4", 32)]
    for pixels, (gpu, name, batch) in enumerate([*asked, ("sm_90", "1x1 8x8", 32)], 1):
        assert shipped_tiles(gpu, tmp_path / "tiles.json")("1x1", name, batch).pixels == pixels


def test_export_builds_loads_and_gates_it(interpreter, tmp_path):
    found = interpreter(rehearsal.export_fused, tmp_path / "model.engine")
    assert 0 < found["features"] < 0.002


@pytest.fixture
def built(pretend_gpu, tmp_path):
    fused_gpu.build(rehearsal.tiny_model(), tmp_path / "model.engine")
    return tmp_path / "model.engine"


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_weight,
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(b""),
        lambda path: ZipFile(path, "w").close(),
        lambda path: path.unlink(),
    ],
    ids=["flipped", "cut short", "empty", "another zip", "missing"],
)
def test_a_damaged_file_is_an_engine_error(built, damage):
    damage(built)
    with pytest.raises(EngineError, match=r"model\.engine"):
        engines.load("fused-gpu", built)


def test_an_engine_gated_on_another_gpu_is_refused(built):
    with rehearsal.pretend_gpu("sm_80"), pytest.raises(EngineError, match=r"on sm_90.* on sm_80"):
        engines.load("fused-gpu", built)


def test_another_format_is_refused(built, monkeypatch):
    monkeypatch.setattr("covidnets.engines.fused_gpu.FORMAT_VERSION", 2)
    with pytest.raises(EngineError, match=r"format 1.*format 2"):
        engines.load("fused-gpu", built)
