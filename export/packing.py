"""FP32 weights to the integer columns that kernels/product.h multiplies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covidnets.engines.cpu_network import GROUP
from covidnets.engines.plan import Weights

ROW_LENGTH = 23000  # kRowLength in kernels/quantise.h
POINT = 0.65  # `a` in kernels/winograd.h
_PANEL = 16
# The floor keeps dead channels from making denormal numbers, which some processors crawl on.
_LEAST_UNIT = 1e-18
_LARGEST_BYTE = 127
# The inputs that are rounded together, at a cubic cost, and those of one matrix product in that.
_TOGETHER, _BLOCK = 1152, 64


def quantised(columns: NDArray[np.floating[Any]]) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """Integers [column, depth] that cannot overflow with any row, and each column's unit.

    The kernels add a weight to an activation in int16, and sum their products in int32.
    """
    # Rounding moves each value by at most 1, and the kernels measure a row's length in FP32.
    rounding = np.sqrt(columns.shape[1])
    longest_row = ROW_LENGTH * 1.002 + rounding
    units = np.maximum(
        np.abs(columns).max(1) / (2**15 - 2 - longest_row),
        np.linalg.norm(columns, axis=1) / (2**31 / longest_row * 0.999 - rounding),
    )
    units = np.maximum(units, _LEAST_UNIT).astype(np.float32)
    scaled = columns / units[:, None]
    # Most activations are positive, so the errors of a column do least harm if they cancel.
    shortfall = (scaled - np.rint(scaled)).mean(1, keepdims=True)
    return np.rint(scaled + shortfall).astype(np.int16), units


def int16_panels(columns: Weights, bias: Weights | float = 0) -> NDArray[np.uint8]:
    integers, units = quantised(columns)
    # Channel 16 h + 8 s + j of a group is half h of word 8 s + j.
    groups = integers.reshape(len(columns) // _PANEL, _PANEL, -1, 2, 2, 8)
    terms = np.einsum("pcghj,pcghj->pc", groups[..., 0, :], groups[..., 1, :], dtype=np.int64)
    return _panels(-terms, groups.transpose(0, 2, 5, 4, 1, 3), units, bias)


def int8_panels(columns: Weights, bias: Weights, sample: Weights) -> NDArray[np.uint8]:
    """Rounded to change their products with the sample's rows little, and keep their mean."""
    if columns.shape[1] * 255 * _LARGEST_BYTE >= 2**31:
        raise ValueError("a layer has too many inputs for 8-bit sums")
    units = np.maximum(np.abs(columns).max(1) / _LARGEST_BYTE, _LEAST_UNIT).astype(np.float32)
    scaled, mean = columns / units[:, None], sample.mean(0)
    # A little of the mean stays in, since that of scans will be another.
    varying = sample - 0.7 * mean
    parts = (slice(start, start + _TOGETHER) for start in range(0, len(mean), _TOGETHER))
    integers = np.hstack([_rounded_together(scaled[:, part], varying[:, part]) for part in parts])
    bias = bias + (scaled - integers) @ mean * units
    words = integers.astype(np.int8).reshape(len(columns) // _PANEL, _PANEL, -1, 4).swapaxes(1, 2)
    return _panels(integers.sum(1, dtype=np.int64), words, units, bias)


def balancing_gains(columns: Weights, sample: Weights) -> Weights:
    """What to multiply each input by, and divide its weights by, for both to round well."""
    inputs, weights = (np.linalg.norm(values, axis=0) + 1e-12 for values in (sample, columns))
    # A channel that the sample leaves idle may not be idle on scans.
    gains = np.sqrt((weights + 0.01 * weights.mean()) / (inputs + 0.3 * inputs.mean()))
    return np.asarray(gains / gains.mean(), np.float32)


def _rounded_together(columns: Weights, sample: Weights) -> Weights:
    """Round one input's weights after another, each making up for the errors before it (GPTQ)."""
    energies = np.square(sample, dtype=np.float64).sum(0)
    # The busiest inputs go first, while most others can still make up for them.
    order = np.argsort(-energies)
    backwards = sample[:, order[::-1]].astype(np.float64)
    products = backwards.T @ backwards
    # The fewer rows there are for each input, the more they are taken for white noise.
    damping = 0.01 + 0.3 * sample.shape[1] / len(sample)
    products += np.diag(damping * (products.diagonal() + energies.mean()) + 1e-30)
    factor = np.linalg.cholesky(products)[::-1, ::-1]
    # The share of an earlier input's error that each later one takes on.
    shares = (factor / factor.diagonal()).T.astype(np.float32)
    exact = columns[:, order].T
    integers, errors = np.empty(exact.shape, np.float32), np.empty(exact.shape, np.float32)
    for start in range(0, len(exact), _BLOCK):
        block = slice(start, start + _BLOCK)
        for index, wanted in enumerate(
            exact[block] + shares[block, :start] @ errors[:start], start
        ):
            wanted += shares[index, start:index] @ errors[start:index]
            integers[index] = np.rint(wanted).clip(-_LARGEST_BYTE, _LARGEST_BYTE)
            errors[index] = exact[index] - integers[index]
    return integers[np.argsort(order)].T


def _panels(
    terms: NDArray[np.int64], words: NDArray[Any], units: Weights, bias: Weights | float
) -> NDArray[np.uint8]:
    """The panels that kernels/product.h reads."""
    parts = [terms.astype(np.uint32), words, units, np.full_like(units, bias)]
    return np.hstack(
        [np.ascontiguousarray(part).reshape(len(words), -1).view(np.uint8) for part in parts]
    )


def winograd_columns(weight: NDArray[np.float32], stride: int) -> NDArray[np.float32]:
    """[out, 3, 3, in] to [out / GROUP * points * GROUP, in], as kernels/winograd.h orders them."""
    points = [POINT, -POINT, 1 / POINT, -1 / POINT]
    if stride == 1:
        transform = _filter_transform([0, *points], taps=3)
    else:
        outer = np.insert(_filter_transform(points, taps=2), 1, 0, axis=1)
        transform = np.vstack([np.tile([0, 1, 0], (4, 1)), outer])
    outputs, _, _, inputs = weight.shape
    both_ways = np.kron(transform, transform).astype(np.float32)
    groups = (both_ways @ weight.reshape(outputs, 9, inputs)).reshape(
        -1, GROUP, len(both_ways), inputs
    )
    return groups.swapaxes(1, 2).reshape(-1, inputs)


def _filter_transform(points: list[float], taps: int) -> NDArray[np.float64]:
    """A filter's values at the points, over Lagrange's denominators, and then at infinity."""
    denominators = (np.subtract.outer(points, points) + np.eye(len(points))).prod(1)
    finite = np.vander(points, taps, increasing=True) / denominators[:, None]
    return np.vstack([finite, np.eye(taps)[-1]])
