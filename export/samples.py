"""What each layer of a network reads from drawn slices. It guides the rounding to 8 bits.

It never sets an activation's scale, so a scan unlike the drawings is not clipped.
"""

from collections.abc import Collection, Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from covidnets.engines.plan import Conv, Plan, Stem, View, Weights
from covidnets.imaging.canvas import CanvasSize, Grey, fit
from covidnets.imaging.phantom import draw_phantom

# Other seeds than the gate's, which must judge the result on slices that had no part in it.
_SEEDS = range(10, 16)
_ROWS_OF_A_SLICE = 1000


def sample_rows(plan: Plan, steps: Collection[int]) -> dict[int, Weights]:
    """Some of the rows that each of these steps multiplies by its weights."""
    samples: dict[int, list[Weights]] = {index: [] for index in steps}
    for crop in map(_drawn, _SEEDS):
        canvas, _ = fit(crop, CanvasSize(plan.height, plan.width))
        for index, rows in enumerate(_rows(plan, canvas)):
            if index in steps:
                # An odd stride does not keep to a few columns of the picture.
                samples[index].append(rows[:: len(rows) // _ROWS_OF_A_SLICE | 1].copy())
    return {index: np.vstack(samples.pop(index)) for index in steps}


@cache
def _drawn(seed: int) -> Grey:
    margin = 96 + 20 * (seed % 3)
    return draw_phantom(seed)[margin:-margin, margin - 48 : 48 - margin]


def _rows(plan: Plan, canvas: Grey) -> Iterator[Weights]:
    """Run the plan in FP32."""
    buffers = [np.zeros((b.height, b.width, b.channels), np.float32) for b in plan.buffers]

    def at(view: View) -> Weights:
        return buffers[view.buffer][..., view.offset : view.offset + view.channels]

    for step in plan.steps:
        match step:
            case Stem():
                grey = canvas[..., None] - np.float32(step.centre)
                rows, varying = _convolved(grey, step.weight, step)
                _, constant = _convolved(np.ones_like(grey), step.inside, step)
                activated = np.maximum(varying + constant + step.bias, 0)
                at(step.target)[:] = _windows(activated, 3, 2, 1).max((2, 3))
                yield rows
            case Conv():
                x = at(step.source)
                if step.activation:
                    x = np.maximum(x * step.activation.scale + step.activation.shift, 0)
                if step.pool:
                    x = _windows(x, 2, 2, 0).mean((2, 3))
                rows, y = _convolved(x, step.weight, step)
                y += step.bias + (at(step.residual) if step.residual else 0)
                at(step.target)[:] = np.maximum(y, 0) if step.relu else y
                yield rows


def _convolved(x: Weights, weight: Weights, step: Stem | Conv) -> tuple[Weights, Weights]:
    windows = _windows(x, weight.shape[1], step.stride, step.padding)
    rows = windows.reshape(-1, weight[0].size)
    return rows, (rows @ weight.reshape(len(weight), -1).T).reshape(*windows.shape[:2], -1)


def _windows(x: Weights, size: int, stride: int, padding: int) -> Weights:
    """[rows, columns, size, size, channels]"""
    padded = np.pad(x, [(padding, padding), (padding, padding), (0, 0)])
    return sliding_window_view(padded, (size, size, x.shape[2]))[::stride, ::stride, 0]
