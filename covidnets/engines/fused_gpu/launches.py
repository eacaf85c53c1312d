"""Groups the steps of a plan into kernel launches, and puts their weights on the device."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covidnets.engines.fused_gpu.weights import border_weights, padded, patch_weights
from covidnets.engines.plan import Activation, Conv, Head, Plan, Stem, View, Weights
from covidnets.errors import ExportError

# Channel counts and offsets must be multiples of this, which aligns every access.
ALIGNMENT = 32
# The widths whose sums fit in registers beside a second product. Wider layers come late in the
# networks, with few pixels: they need the programs that splitting their channels gives.
_ON_CHIP = (32, 64, 128)


class Layer(NamedTuple):
    weight: Tensor  # FP16 [out, depth]
    bias: Tensor  # FP32 [out]
    depth: int


class Norm(NamedTuple):
    scale: Tensor
    shift: Tensor


@dataclass(frozen=True)
class Launch:
    kernel: str
    # Launches of one kind suit the same tile, unless they have been tuned one by one.
    kind: str
    # The kernel's arguments, with a View in place of each activation.
    arguments: dict[str, Any]
    steps: tuple[Stem | Conv | Head, ...]

    @property
    def views(self) -> dict[str, View]:
        return {name: view for name, view in self.arguments.items() if isinstance(view, View)}


def fuse(plan: Plan, device: str) -> list[Launch]:
    stem = plan.steps[0]
    assert isinstance(stem, Stem)
    fuser = _Fuser([step for step in plan.steps if isinstance(step, Conv)], plan.head, device)
    launches = [fuser.stem(stem, plan)]
    while fuser.convs:
        launches.append(fuser.bottleneck() or fuser.dense() or fuser.conv())
    launches.append(fuser.head(plan.head))
    for launch in launches:
        for view in launch.views.values():
            sizes = view.offset, view.channels, plan.buffers[view.buffer].channels
            _require(not any(size % ALIGNMENT for size in sizes), f"channels in {ALIGNMENT}s")
    return launches


class _Fuser:
    """Eats the convolutions from the front, a launch's worth at a time."""

    def __init__(self, convs: list[Conv], head: Head, device: str) -> None:
        self.convs, self.device = convs, device
        read = [head.source, *(view for conv in convs for view in (conv.source, conv.residual))]
        self.readers = Counter(view.buffer for view in read if view)
        for conv in convs:
            _require(2 * conv.padding + 1 == _size(conv), "padding of half the window")
            prepared = conv.activation or conv.pool
            _require(not prepared or _pointwise(conv), "a 1x1 after a batch norm or pooling")

    def stem(self, stem: Stem, plan: Plan) -> Launch:
        out, size, _ = stem.weight.shape
        _require(out in _ON_CHIP, f"a stem with one of {_ON_CHIP} channels")
        _require(stem.centre in range(256), "a whole grey level as the centre")
        weights, (border, cases) = patch_weights(stem), border_weights(stem, plan)
        bias = stem.bias + stem.inside.sum((1, 2))
        arguments = {
            "layer": self.layer(weights, bias),
            "border": self.layer(border, bias),
            "cases": torch.tensor(cases, dtype=torch.int32, device=self.device).contiguous(),
            "target": stem.target,
            "height": plan.height,
            "width": plan.width,
            "centre": int(stem.centre),
            "STRIDE": stem.stride,
            "PADDING": stem.padding,
            "SIDE": size + 2 * stem.stride,
            "TAPS": weights.shape[2],
            "CASES": border.shape[2],
            "OUT": out,
        }
        return Launch("stem", "stem", arguments, (stem,))

    def conv(self) -> Launch:
        steps = self.with_projection(0)
        conv = steps[-1]
        arguments = self.shortcut(steps, "layer") | {
            "source": conv.source,
            "norm": self.norm(conv.activation),
            "target": conv.target,
            "SIZE": _size(conv),
            "STRIDE": conv.stride,
            "POOL": conv.pool,
            "RELU": conv.relu,
        }
        kind = "transition" if conv.pool else "1x1" if _size(conv) == 1 else "3x3"
        kind += " residual" * (kind == "1x1" and conv.residual is not None and len(steps) == 1)
        return self.take("conv", kind, arguments, steps)

    def bottleneck(self) -> Launch | None:
        first, steps = self.convs[0], self.with_projection(1)
        if not (steps and _plain_3x3(first) and first.relu and first.target.channels in _ON_CHIP):
            return None
        expansion = steps[-1]
        if not (self.only_feeds(first, expansion.source) and expansion.residual):
            return None
        shortcut = steps[0].source if steps[1:] else expansion.residual
        if steps[1:] and shortcut.channels not in (*_ON_CHIP, 2 * _ON_CHIP[-1]):
            return None
        if not (_pointwise(expansion) and expansion.relu) or expansion.activation or expansion.pool:
            return None
        reduction = self.reduction(1 + len(steps))
        if reduction and (reduction.activation or reduction.source != expansion.target):
            reduction = None
        arguments = self.shortcut(steps, "expansion") | self.reducing(reduction)
        arguments |= {
            "source": first.source,
            "layer": self.layer(first.weight, first.bias),
            "target": expansion.target,
            "STRIDE": first.stride,
            "MIDDLE": first.target.channels,
            "SHORTCUT": shortcut.channels,
            "OUT": expansion.target.channels,
        }
        wide = _ON_CHIP[-1] in (arguments["MIDDLE"], arguments["REDUCED"])
        kind = "bottleneck wide" if wide else "bottleneck narrow"
        kind += " projected" * (len(steps) > 1)
        return self.take("bottleneck", kind, arguments, [first, *steps, reduction])

    def dense(self) -> Launch | None:
        conv, reduction = self.convs[0], self.reduction(1)
        target, earlier = conv.target, None
        if not _plain_3x3(conv) or conv.relu or conv.stride > 1 or target.channels != ALIGNMENT:
            return None
        if reduction and reduction.source == View(target.buffer, 0, target.offset + ALIGNMENT):
            earlier = View(target.buffer, 0, target.offset)
        else:
            reduction = None
        arguments = self.reducing(reduction) | {
            "source": conv.source,
            "layer": self.layer(conv.weight, conv.bias),
            "target": target,
            "earlier": earlier,
            "norm": self.norm(reduction.activation) if reduction else None,
            "GROWTH": target.channels,
        }
        return self.take("dense", "dense", arguments, [conv, reduction])

    def head(self, head: Head) -> Launch:
        weight, bias = padded(head.weight, 0), padded(head.bias, 0)
        arguments = {
            "source": head.source,
            "norm": self.norm(head.activation),
            "layer": self.layer(weight, bias),
            "classes": len(head.bias) - head.opacity,
            "CLASSES": len(bias),
        }
        return Launch("head", "head", arguments, (head,))

    def take(self, kernel: str, kind: str, arguments: dict[str, Any], steps: Any) -> Launch:
        steps = tuple(step for step in steps if step)
        del self.convs[: len(steps)]
        return Launch(kernel, kind, arguments, steps)

    def only_feeds(self, conv: Conv, view: View | None) -> bool:
        return conv.target == view and self.readers[conv.target.buffer] == 1

    def with_projection(self, index: int) -> list[Conv]:
        """The convolution at this index, or both if it only makes the next one's shortcut."""
        match self.convs[index : index + 2]:
            case [
                Conv(activation=None, pool=False, residual=None, relu=False) as first,
                second,
            ] if _size(first) == 1 and self.only_feeds(first, second.residual):
                return [first, second]
        return self.convs[index : index + 1]

    def shortcut(self, steps: list[Conv], name: str) -> dict[str, Any]:
        """A convolution as the argument `name`, with its shortcut."""
        conv, projection = steps[-1], None
        if len(steps) > 1:
            projection = self.layer(steps[0].weight, steps[0].bias)
            conv = replace(conv, residual=steps[0].source, bias=conv.bias + steps[0].bias)
        return {
            name: self.layer(conv.weight, conv.bias),
            "shortcut": conv.residual,
            "projection": projection,
            "SHORTCUT_STRIDE": steps[0].stride if projection else 1,
        }

    def reduction(self, index: int) -> Conv | None:
        match self.convs[index : index + 1]:
            case [Conv(pool=False, residual=None, relu=True) as conv] if _pointwise(conv):
                return conv if conv.target.channels in _ON_CHIP else None
        return None

    def reducing(self, conv: Conv | None) -> dict[str, Any]:
        if conv is None:
            return {"reduction": None, "reduced": None, "REDUCED": 0}
        layer = self.layer(conv.weight, conv.bias)
        return {"reduction": layer, "reduced": conv.target, "REDUCED": conv.target.channels}

    def layer(self, weight: Weights, bias: Weights) -> Layer:
        matrix = self.upload(weight.reshape(len(weight), -1)).half()
        _require(bool(matrix.isfinite().all()), "weights that FP16 can hold")
        return Layer(matrix, self.upload(bias), matrix.shape[1])

    def norm(self, activation: Activation | None) -> Norm | None:
        if activation is None:
            return None
        return Norm(self.upload(activation.scale), self.upload(activation.shift))

    def upload(self, values: Weights) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device).contiguous()


def _size(conv: Conv) -> int:
    return int(conv.weight.shape[1])


def _pointwise(conv: Conv) -> bool:
    return _size(conv) == conv.stride == 1


def _plain_3x3(conv: Conv) -> bool:
    return _size(conv) == 3 and conv.residual is None


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ExportError(f"the fused-gpu kernels need {what}")
