"""The fused kernels' numbers: in Triton's interpreter, and on the GPU where there is one."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from covidnets.engines.fused_gpu.launches import fuse
from covidnets.engines.fused_gpu.tiles import SETTINGS
from covidnets.engines.plan import compile_plan
from covidnets.export import gate
from tests.gpu import plans
from tests.plan_reference import run_in_pytorch


def assert_close(found, wanted, what):
    # Element by element, since one wrong border pixel would vanish in a norm.
    np.testing.assert_allclose(found, wanted, 0, 0.003 * np.abs(wanted).max(), err_msg=what)


def assert_computes(trace, plan, batch, setting):
    canvases = plans.random_canvases(plan, batch)
    outputs, launches = trace(plan, canvases, setting)
    wanted, buffers = run_in_pytorch(plan, canvases)
    for kind, held in launches:
        for view, values in held.items():
            channels = slice(view.offset, view.offset + view.channels)
            assert_close(values, buffers[view.buffer][..., channels], f"{kind}: {view}")
    for name, values in wanted.tensors.items():
        assert_close(outputs.tensors[name], values, name)


@pytest.mark.parametrize("setting", [("default", 1), ("sm_90", 32)], ids=str)
@pytest.mark.parametrize("make_plan", [plans.residual_plan, plans.dense_plan])
def test_every_launch_matches_pytorch(trace, make_plan, setting):
    assert_computes(trace, make_plan(), 3, setting)


def test_those_plans_use_every_kind_of_launch():
    both = plans.residual_plan(), plans.dense_plan()
    kinds = {launch.kind for plan in both for launch in fuse(plan, "cpu")}
    assert kinds == json.loads(SETTINGS.read_text())["default"]["large"].keys()


@pytest.mark.parametrize("size", [(1, 2), (7, 4), (13, 18), (47, 52)], ids=str)
def test_stem_and_head_take_any_canvas(trace, size):
    assert_computes(trace, plans.stem_and_head(*size), 2, ("default", 32))


def test_an_overflow_reaches_the_outputs(trace):
    plan = plans.residual_plan(5, 5)
    plan.steps[1].bias[:] = 1e5
    outputs, _ = trace(plan, plans.random_canvases(plan, 1), None)
    assert not np.isfinite(outputs.logits).any()


def test_a_whole_network_passes_the_gate(trace, small_model):
    plan = compile_plan(small_model)
    engine = SimpleNamespace(run=lambda canvases: trace(plan, canvases, None)[0])
    gate.check(engine, gate.Reference.attached_to(small_model))
