"""Weights rearranged so that the stem and the head are matrix products too."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covidnets.engines.plan import Plan, Stem, Weights

_POOL = 3
# Added where the pool covers its own padding. Minus infinity, times zero, would be NaN.
_NEVER_LARGEST = np.finfo(np.float16).min


def padded(values: NDArray[Any], axis: int) -> Weights:
    """With zeros, to a length that a matrix product takes: a power of two, and at least 16."""
    length = values.shape[axis]
    widths = [(0, 0)] * values.ndim
    widths[axis] = 0, max(16, 1 << (length - 1).bit_length()) - length
    return np.pad(values, widths).astype(np.float32)


def patch_weights(stem: Stem) -> Weights:
    """[out, position, tap]: the window at each position under the pool, in their common patch."""
    slack = (_POOL - 1) * stem.stride
    positions = [
        np.pad(stem.weight, [(0, 0), (y, slack - y), (x, slack - x)]).reshape(len(stem.weight), -1)
        for y, x in product(range(0, slack + 1, stem.stride), repeat=2)
    ]
    return padded(np.stack(positions, 1), 2)


def border_weights(stem: Stem, plan: Plan) -> tuple[Weights, NDArray[np.intp]]:
    """[out, position, case] to add for the taps that miss the canvas, and each pixel's case."""
    row_taps, rows = _cases(stem, plan.height)
    column_taps, columns = _cases(stem, plan.width)
    reached = np.einsum("riy,cjx,oyx->oijrc", row_taps, column_taps, stem.inside)
    exists = np.einsum("ri,cj->ijrc", row_taps.any(2), column_taps.any(2))
    whole = stem.inside.sum((1, 2)).reshape(-1, 1, 1, 1, 1)
    added = np.where(exists, reached - whole, _NEVER_LARGEST)
    return padded(added.reshape(len(added), _POOL**2, -1), 2), np.add.outer(
        rows * len(column_taps), columns
    )


def _cases(stem: Stem, side: int) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Along one side: which taps lie on the canvas, as [case, position, tap], and the cases."""
    size = stem.weight.shape[1]
    starts = np.arange(-stem.padding, side + stem.padding - size + 1, stem.stride)
    taps = starts[:, None] + np.arange(size)
    on_canvas = np.pad((taps >= 0) & (taps < side), [(1, 1), (0, 0)])
    pools = np.stack([on_canvas[start : start + _POOL] for start in range(0, len(starts), 2)])
    distinct, cases = np.unique(pools, axis=0, return_inverse=True)
    return distinct, cases.ravel()
