"""Small plans that each single out one kernel."""

from dataclasses import replace
from functools import partial

import numpy as np

from covidnets.engines.plan import Activation, Buffer, Conv, Head, Plan, Stem, View
from tests.plan_reference import run_in_pytorch


class Builder:
    """Starts with a stem whose output is `height` by `width`, and ends by showing every channel."""

    def __init__(self, height, width, channels=32, size=7, stride=2, spare=0):
        self.rng = np.random.default_rng(0)
        self.canvas = [(side - 1) * 2 * stride + 1 + spare for side in (height, width)]
        self.buffers = [Buffer(height, width, channels)]
        self.last = View(0, 0, channels)
        weight, inside = self.normal(2, channels, size, size) / size
        bias = self.normal(channels)
        self.steps = [Stem(self.last, 117.0, weight / 64, inside, bias, stride, size // 2)]

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def activation(self):
        return Activation(*self.normal(2, self.last.channels))

    def conv(self, outputs, size=1, stride=1, activated=False, pool=False, **fields):
        shape, inputs = self.buffers[self.last.buffer], self.last.channels
        sides = ((side // (1 + pool) - 1) // stride + 1 for side in (shape.height, shape.width))
        if "target" not in fields:
            self.buffers.append(Buffer(*sides, outputs))
        weight = self.normal(outputs, size, size, inputs) / (size * inputs**0.5)
        target = View(len(self.buffers) - 1, 0, outputs)
        activation = self.activation() if activated else None
        step = Conv(self.last, target, weight, self.normal(outputs), stride, size // 2, activation)
        self.steps.append(replace(step, pool=pool, **fields))
        self.last = self.steps[-1].target
        return self

    def constant(self, values, relu=False):
        """The same vector in every pixel."""
        weight = np.zeros((len(values), 1, 1, self.last.channels), np.float32)
        return self.conv(len(values), weight=weight, bias=np.float32(values), relu=relu)

    def plan(self, activated=False):
        channels = self.last.channels
        identity, zeros = np.eye(channels, dtype=np.float32), np.zeros(channels, np.float32)
        head = Head(self.last, identity, zeros, self.activation() if activated else None)
        return Plan(*self.canvas, tuple(self.buffers), (*self.steps, head))


def _one(height, width, inputs, outputs, **settings):
    # The first convolution makes the inputs signed.
    return Builder(height, width).conv(inputs).conv(outputs, **settings).plan()


def _residual(kept):
    """The sum is written over the shortcut, unless a later step still reads that."""
    builder = Builder(5, 7, 64)
    shortcut = builder.last
    builder.conv(32).conv(64, residual=shortcut, relu=not kept)
    return (builder.conv(64, residual=shortcut) if kept else builder).plan()


def _dense_block():
    builder = Builder(7, 9)
    builder.buffers[0] = Buffer(7, 9, 96)
    for offset, size in [(32, 3), (64, 1)]:
        builder.conv(64, activated=True, relu=True).conv(32, size, target=View(0, offset, 32))
        builder.last = View(0, 0, offset + 32)
    return builder.plan(activated=True)


def _aligned(depth, size=1, stride=1, magnitude=1.0, side=9):
    """Weights parallel and opposed to the activations: the largest sums that there can be."""
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), depth)
    columns = np.outer(np.resize(np.float32([1, -1]), 32), signs)
    weight = np.tile(columns[:, None, None], (1, size, size, 1))
    builder = Builder(side, side).constant(signs * magnitude)
    return builder.conv(32, size, stride, weight=weight, bias=np.zeros(32, np.float32)).plan()


def _spike(sign):
    """The largest activation meets the largest weight in every position of a group."""
    weight = sign * np.eye(32, dtype=np.float32)[:, None, None]
    return Builder(2, 2).constant(sign * np.eye(32)[3]).conv(32, weight=weight).plan()


CASES = {
    "stem": lambda: Builder(9, 21, 64).plan(),
    **{
        f"stem+{spare}": lambda spare=spare: Builder(3, 2, spare=spare).plan()
        for spare in (1, 2, 3)
    },
    "stem of one pixel": lambda: Builder(1, 1).plan(),
    "stem 3x3": lambda: Builder(5, 4, 96, size=3, stride=1).plan(),
    "1x1": partial(_one, 11, 13, 96, 160),
    "1x1 of one pixel": partial(_one, 1, 1, 64, 96, relu=True),
    "1x1 stride 2": partial(_one, 9, 6, 64, 32, stride=2),
    "1x1 activated": partial(_one, 3, 23, 160, 64, activated=True, relu=True),
    "1x1 pooled": partial(_one, 7, 10, 64, 32, pool=True),
    "1x1 activated and pooled": partial(_one, 6, 7, 96, 64, activated=True, pool=True),
    "3x3 stride 2": partial(_one, 10, 13, 64, 96, size=3, stride=2, relu=True),
    "5x5": partial(_one, 3, 6, 32, 32, size=5),
    "winograd": partial(_one, 22, 27, 64, 96, size=3),
    "winograd of one pixel": partial(_one, 1, 1, 32, 64, size=3),
    "winograd of whole tiles": partial(_one, 4, 8, 160, 32, size=3, relu=True),
    "winograd stride 2, odd sides": partial(_one, 33, 37, 64, 32, size=3, stride=2),
    "winograd stride 2, even sides": partial(_one, 32, 38, 32, 64, size=3, stride=2, relu=True),
    "residual in place": partial(_residual, kept=False),
    "residual kept": partial(_residual, kept=True),
    "dense block": _dense_block,
    "worst 1x1": partial(_aligned, 2048),
    "worst 3x3 stride 2": partial(_aligned, 512, size=3, stride=2),
    "worst winograd": partial(_aligned, 512, size=3),
    "worst winograd stride 2": partial(_aligned, 128, size=3, stride=2, side=31),
    "worst positive spike": partial(_spike, 1),
    "worst negative spike": partial(_spike, -1),
    "huge": partial(_aligned, 128, magnitude=1e12),
    "tiny": partial(_aligned, 128, magnitude=1e-12),
    "zero": partial(_aligned, 128, size=3, magnitude=0),
}


# Winograd with stride 1 is the same in both precisions.
INT8_CASES = [case for case in CASES if "winograd" not in case or "stride 2" in case]


def canvases_for(plan):
    """Noise, black, white and stripes: with three threads, three alone and one shared."""
    canvases = np.random.default_rng(1).integers(0, 256, (4, plan.height, plan.width), np.uint8)
    canvases[0], canvases[1], canvases[2] = 0, 255, np.arange(plan.width) % 2 * 255
    return canvases


def assert_matches_pytorch(plan, canvases, features, maps, int8):
    """Every single value, so that one wrong pixel at an edge cannot hide in a mean."""
    expected, _ = run_in_pytorch(plan, canvases)
    for found, wanted in [(features, expected.features), (maps, expected.maps)]:
        limit = (3e-2 if int8 else 2e-3) * np.abs(wanted).max()
        np.testing.assert_allclose(found.reshape(wanted.shape), wanted, rtol=0, atol=limit)
