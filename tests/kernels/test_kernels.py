"""Each kernel against PyTorch, in every variant that this processor runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covidnets.engines.cpu_program import Kind
from covidnets.engines.fused_cpu import FusedCpu, variants
from covidnets.export.fused_cpu import lower
from covidnets.export.packing import ROW_LENGTH, quantised
from tests.kernels.plans import CASES, Builder, assert_matches_pytorch, canvases_for


def check(plan, variant, threads):
    program, canvases = lower(plan), canvases_for(plan)
    alone, shared = (FusedCpu(program, count, variant).run(canvases) for count in (1, threads))
    assert_matches_pytorch(plan, canvases, alone.features, alone.maps)
    np.testing.assert_array_equal(shared.maps, alone.maps)


@pytest.mark.parametrize("variant", variants())
@pytest.mark.parametrize("case", CASES)
def test_kernel_matches_pytorch_on_any_number_of_threads(case, variant):
    check(CASES[case](), variant, threads=3)


@pytest.mark.parametrize("case", [case for case in CASES if "winograd" in case or "3x3" in case])
def test_case_reaches_the_kernel_that_it_names(case):
    assert (lower(CASES[case]()).steps[-2].kind == Kind.WINOGRAD) == ("winograd" in case)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    sides=st.tuples(st.integers(1, 48), st.integers(1, 48)),
    channels=st.tuples(*[st.sampled_from([32, 64, 96])] * 2),
    window=st.tuples(st.sampled_from([1, 3]), st.sampled_from([1, 2])),
    variant=st.sampled_from(variants()),
    threads=st.integers(2, 17),
)
def test_any_shape(sides, channels, window, variant, threads):
    check(Builder(*sides, channels[0]).conv(channels[1], *window).plan(), variant, threads)


@pytest.mark.parametrize("depth", [32, 64, 576, 4608])
def test_no_row_can_overflow_with_a_packed_column(depth):
    rng = np.random.default_rng(0)
    shapes = [np.ones(depth), np.eye(depth)[0], rng.normal(size=depth), rng.standard_cauchy(depth)]
    columns = quantised(np.float32(shapes))[0].astype(np.int64)
    # The worst row is parallel to the column, a little too long, and rounded up everywhere.
    lengths = np.linalg.norm(columns, axis=1, keepdims=True)
    rows = np.abs(columns) / lengths * ROW_LENGTH * 1.001 + 0.5
    assert (rows * np.abs(columns)).sum(1).max() < 2**31
    assert np.abs(columns).max() + ROW_LENGTH * 1.001 + 0.5 < 2**15
