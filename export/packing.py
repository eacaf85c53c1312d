"""FP32 weights to the int16 columns that kernels/product.h multiplies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covidnets.engines.cpu_program import GROUP

ROW_LENGTH = 23000  # kRowLength in kernels/product.h
POINT = 0.65  # `a` in kernels/winograd.h
_PANEL = 16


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
    # The floor keeps dead channels from making denormal numbers, which some processors crawl on.
    units = np.maximum(units, 1e-18).astype(np.float32)
    scaled = columns / units[:, None]
    # Most activations are positive, so the errors of a column do least harm if they cancel.
    shortfall = (scaled - np.rint(scaled)).mean(1, keepdims=True)
    return np.rint(scaled + shortfall).astype(np.int16), units


def packed(
    columns: NDArray[np.floating[Any]], bias: NDArray[np.float32] | float = 0
) -> NDArray[np.uint8]:
    """The panels that kernels/product.h reads."""
    integers, units = quantised(columns)
    # Channel 16 h + 8 s + j of a group is half h of word 8 s + j.
    groups = integers.reshape(len(columns) // _PANEL, _PANEL, -1, 2, 2, 8)
    terms = np.einsum("pcghj,pcghj->pc", groups[..., 0, :], groups[..., 1, :], dtype=np.int64)
    pairs = groups.transpose(0, 2, 5, 4, 1, 3)
    parts = [(-terms).astype(np.uint32), pairs, units, np.full_like(units, bias)]
    panels = [np.ascontiguousarray(part).reshape(len(groups), -1).view(np.uint8) for part in parts]
    return np.hstack(panels)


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
