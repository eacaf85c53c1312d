"""The least arithmetic and memory traffic that a launch needs, and what the GPU can do."""

from functools import partial

import torch

from benchmarks.gpu.harness import seconds
from covidnets.engines import cuda
from covidnets.engines.plan import Conv, Head, Stem

_FP16_BYTES = 2


def multiply_adds(schedule, launch):
    """For one slice, as the plan states them: padding and recomputing earn nothing."""
    total = 0
    for step in launch.steps:
        area = _area(schedule, step.source if isinstance(step, Head) else step.target)
        # The stem's convolution has four pixels for each pooled one.
        total += step.weight.size * area * (4 if isinstance(step, Stem) else 1)
    return total


def bytes_moved(schedule, launch, batch):
    """Each weight and input read once, and each output written once."""
    # A 1x1 with stride 2 skips three pixels in four.
    pixels = {
        step.source: _area(schedule, step.target)
        for step in launch.steps
        if isinstance(step, Conv) and step.weight.shape[1] < step.stride
    }
    views = launch.views.values()
    values = sum(view.channels * pixels.get(view, _area(schedule, view)) for view in views)
    height, width = schedule.shapes[0]
    canvas = height * width if launch.kernel == "stem" else 0
    weights = sum(step.weight.size for step in launch.steps)
    return batch * (values * _FP16_BYTES + canvas) + weights * _FP16_BYTES


def ceilings(side=8192):
    """Multiply-adds and bytes a second, from a large product and a copy far past the cache."""
    a, b, c = torch.randn(3, side, side, dtype=torch.half, device=cuda.DEVICE)
    source, target = torch.randn(2, 4 * side * side, dtype=torch.half, device=cuda.DEVICE)
    product, copy = partial(torch.mm, a, b, out=c), partial(target.copy_, source)
    return side**3 / seconds(product), 2 * source.nbytes / seconds(copy)


def _area(schedule, view):
    buffer = schedule.buffers[view.buffer]
    return buffer.height * buffer.width
