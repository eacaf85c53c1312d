"""Small random plans that between them use every kind of launch."""

import numpy as np

from covidnets.engines.plan import Activation, Buffer, Conv, Head, Plan, Stem, View


class Draft:
    def __init__(self, height, width):
        self.size, self.rng = (height, width), np.random.default_rng(0)
        self.buffers = [Buffer((height + 3) // 4, (width + 3) // 4, 64)]
        self.stem = View(0, 0, 64)
        weight, inside = self.normal(0.002, 64, 7, 7), self.normal(0.05, 64, 7, 7)
        self.steps = [Stem(self.stem, 117.0, weight, inside, self.normal(0.5, 64), 2, 3)]

    def normal(self, deviation, *shape):
        return self.rng.normal(0, deviation, shape).astype(np.float32)

    def activation(self, view):
        return Activation(1 + self.normal(0.5, view.channels), self.normal(0.5, view.channels))

    def conv(self, source, out, size=1, stride=1, *, norm=False, target=None, **options):
        shape, step = self.buffers[source.buffer], 2 if options.get("pool") else 1
        if target is None:
            sides = ((side // step - 1) // stride + 1 for side in (shape.height, shape.width))
            self.buffers.append(Buffer(*sides, out))
            target = View(len(self.buffers) - 1, 0, out)
        weight = self.normal(
            (size * size * source.channels) ** -0.5, out, size, size, source.channels
        )
        activation = self.activation(source) if norm else None
        self.steps.append(
            Conv(
                source,
                target,
                weight,
                self.normal(0.3, out),
                stride,
                size // 2,
                activation,
                **options,
            )
        )
        return target

    def bottleneck(self, x, middle, out, stride=1):
        inner = self.conv(self.conv(x, middle, relu=True), middle, 3, stride, relu=True)
        shortcut = x if x.channels == out and stride == 1 else self.conv(x, out, 1, stride)
        return self.conv(inner, out, residual=shortcut, relu=True)

    def dense_layer(self, x):
        shape = self.buffers[x.buffer]
        self.buffers[x.buffer] = Buffer(shape.height, shape.width, x.channels + 32)
        inner = self.conv(x, 128, norm=True, relu=True)
        self.conv(inner, 32, 3, target=View(x.buffer, x.channels, 32))
        return View(x.buffer, 0, x.channels + 32)

    def plan(self, x, classes=3, norm=False, opacity=False):
        rows = classes + opacity
        weight, bias = self.normal(0.2, rows, x.channels), self.normal(1, rows)
        head = Head(x, weight, bias, self.activation(x) if norm else None, opacity)
        return Plan(*self.size, tuple(self.buffers), (*self.steps, head))


def residual_plan(height=22, width=35):
    draft = Draft(height, width)
    x = draft.stem
    # Those with 160 middle channels are too wide to fuse.
    for block in [
        (64, 96),
        (64, 96),
        (64, 128),
        (128, 160, 2),
        (128, 160),
        (160, 96, 2),
        (160, 96),
    ]:
        x = draft.bottleneck(x, *block)
    return draft.plan(x)


def dense_plan(height=29, width=36):
    draft = Draft(height, width)
    x = draft.stem
    for _ in range(3):
        x = draft.dense_layer(x)
    x = draft.conv(draft.dense_layer(draft.conv(x, 96, norm=True, pool=True)), 64, relu=True)
    return draft.plan(draft.conv(x, 96, pool=True), classes=2, norm=True, opacity=True)


def stem_and_head(height, width):
    draft = Draft(height, width)
    return draft.plan(draft.stem, classes=16, norm=True, opacity=True)


def random_canvases(plan, batch):
    return np.random.default_rng(1).integers(0, 256, (batch, plan.height, plan.width), np.uint8)
