"""Each kernel against PyTorch, in every variant that this processor runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covidnets.engines.cpu_network import Kind
from covidnets.engines.fused_cpu import FusedCpu, variants
from covidnets.export.fused_cpu import lower
from covidnets.export.packing import ROW_LENGTH, _rounded_together, quantised
from tests.kernels.plans import CASES, INT8_CASES, Builder, assert_matches_pytorch, canvases_for


def check(plan, variant, threads, int8=False):
    network, canvases = lower(plan, int8), canvases_for(plan)
    alone, shared = (FusedCpu(network, count, variant).run(canvases) for count in (1, threads))
    assert_matches_pytorch(plan, canvases, alone.features, alone.maps, int8)
    np.testing.assert_array_equal(shared.maps, alone.maps)


@pytest.mark.parametrize("variant", variants())
@pytest.mark.parametrize("case", CASES)
def test_kernel_matches_pytorch_on_any_number_of_threads(case, variant):
    check(CASES[case](), variant, threads=3)


@pytest.mark.parametrize("variant", variants())
@pytest.mark.parametrize("case", INT8_CASES)
def test_8_bit_kernel_matches_pytorch_on_any_number_of_threads(case, variant):
    check(CASES[case](), variant, threads=3, int8=True)


@pytest.mark.parametrize("variant", variants())
@pytest.mark.parametrize("lowest", [0, -127])
def test_8_bit_products_of_bytes_are_exact(variant, lowest):
    rng = np.random.default_rng(0)
    row, weight = rng.integers(lowest, lowest + 255, 96), rng.integers(-127, 128, (64, 1, 1, 96))
    row[0], weight[..., 1] = 127 if lowest else 255, -127
    builder = Builder(2, 3).constant(row, relu=not lowest)
    plan = builder.conv(64, weight=np.float32(weight), bias=np.zeros(64, np.float32)).plan()
    network = lower(plan, int8=True)
    assert (network.calls[-2].bits, network.calls[-2].zero) == (8, 128 if lowest else 0)
    found = FusedCpu(network, 1, variant).run(canvases_for(plan)).maps[0, :, 1, 2]
    np.testing.assert_allclose(found, weight[:, 0, 0] @ row, rtol=0, atol=0.1)


def test_weights_rounded_together_change_correlated_products_less():
    rng = np.random.default_rng(0)
    sample, unseen = np.float32(rng.normal(size=(2, 2000, 16)) @ rng.normal(size=(16, 160)))
    columns = np.float32(rng.normal(0, 20, (32, 160)))
    together, alone = (
        np.linalg.norm(unseen @ (integers - columns).T)
        for integers in (_rounded_together(columns, sample), np.rint(columns))
    )
    assert together < alone / 2


@pytest.mark.parametrize("case", [case for case in CASES if "winograd" in case or "3x3" in case])
def test_case_reaches_the_kernel_that_it_names(case):
    assert (lower(CASES[case]()).calls[-2].kind == Kind.WINOGRAD) == ("winograd" in case)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    sides=st.tuples(st.integers(1, 48), st.integers(1, 48)),
    channels=st.tuples(*[st.sampled_from([32, 64, 96])] * 2),
    window=st.tuples(st.sampled_from([1, 3]), st.sampled_from([1, 2])),
    variant=st.sampled_from(variants()),
    threads=st.integers(2, 17),
    int8=st.booleans(),
)
def test_any_shape(sides, channels, window, variant, threads, int8):
    check(Builder(*sides, channels[0]).conv(channels[1], *window).plan(), variant, threads, int8)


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
