"""Builds the fused-cpu engine: picks a kernel for each step of the plan and packs its weights."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from covidnets.engines.cpu_network import (
    STEM_SIDE,
    Channels,
    KernelCall,
    Kind,
    PackedNetwork,
    Shape,
)
from covidnets.engines.fused_cpu import variants
from covidnets.engines.plan import (
    Activation,
    Conv,
    Head,
    Plan,
    Stem,
    Step,
    View,
    Weights,
    compile_plan,
)
from covidnets.errors import ExportError
from covidnets.export.packing import balancing_gains, int8_panels, int16_panels, winograd_columns
from covidnets.export.samples import sample_rows

log = logging.getLogger(__name__)
Lowered = tuple[KernelCall, dict[str, NDArray[Any]]]

# Winograd with stride 2 has nine times the weights. For fewer pixels, fetching them is the slower.
_FEW_PIXELS = 256
_SIGNED_ZERO = 128
_MULTIPLY_BYTES = "avx512", "dotprod"


def build(model: onnx.ModelProto, path: Path, int8: bool = False) -> None:
    if int8 and variants()[0] not in _MULTIPLY_BYTES:
        log.warning("this processor has no 8-bit dot product, so the default precision is faster")
    lower(compile_plan(model), int8).save(path)


def lower(plan: Plan, int8: bool = False) -> PackedNetwork:
    buffers = [Shape(plan.height, plan.width, 1)]
    buffers += [Shape(buffer.height, buffer.width, buffer.channels) for buffer in plan.buffers]
    # Only the steps that have a sample run in 8 bits.
    narrow = [index for index, step in enumerate(plan.steps) if _suits_8_bits(step)]
    samples = sample_rows(plan, narrow) if int8 else {}
    calls, chunks = [], []
    try:
        for index, step in enumerate(plan.steps):
            match step:
                case Stem():
                    call, parameters = _stem(step, samples.get(index))
                case Conv() if index not in samples and _suits_winograd(step, plan):
                    call, parameters = _winograd(step)
                case Conv():
                    call, parameters = _direct(step, plan, samples.get(index))
                case Head():
                    call, parameters = _head(step, maps=len(buffers))
                    buffers.append(buffers[call.source.buffer]._replace(channels=len(step.bias)))
            calls.append(call)
            for name, size in call.parameter_bytes().items():
                chunks.append(parameters[name].tobytes().ljust(size, b"\0") if size else b"")
        packed = np.frombuffer(b"".join(chunks), np.uint8)
        return PackedNetwork(tuple(buffers), tuple(calls), packed, plan.head.opacity)
    except ValueError as error:
        raise ExportError(f"the fused-cpu engine cannot run this network: {error}") from error


def _stem(stem: Stem, sample: Weights | None) -> Lowered:
    if stem.centre not in range(255):
        raise ValueError("its stem is not centred on a whole grey level")
    size = stem.weight.shape[1]
    call = KernelCall(
        Kind.STEM, Channels(0, 0, 1), _channels(stem.target), None, size, stem.stride, stem.padding
    )

    def squared(windows: Weights) -> Weights:
        widths = [(0, 0), (0, STEM_SIDE - size), (0, STEM_SIDE - size)]
        return np.pad(windows.reshape(-1, size, size), widths).reshape(len(windows), -1)

    columns, bias = squared(stem.weight), stem.bias + stem.inside.sum((1, 2))
    if sample is None:
        weights = int16_panels(columns, bias)
    else:
        call = call._replace(bits=8, zero=int(stem.centre))
        weights = int8_panels(columns, bias, squared(sample))
    shift = np.array(-stem.centre, np.float32)
    return call, {"weights": weights, "scale": stem.inside.transpose(1, 2, 0), "shift": shift}


def _suits_8_bits(step: Step) -> bool:
    if not isinstance(step, Conv):
        return isinstance(step, Stem)
    # All that a dense block has found passes through its transition, which is little work.
    transition = step.activation and step.pool
    # With stride 1, Winograd saves as much as 8 bits would.
    return not transition and (step.weight.shape[1], step.stride) != (3, 1)


def _suits_winograd(conv: Conv, plan: Plan) -> bool:
    target = plan.buffers[conv.target.buffer]
    plain = not (conv.activation or conv.pool or conv.residual)
    pays = conv.stride == 1 or (conv.stride == 2 and target.height * target.width >= _FEW_PIXELS)
    return plain and pays and (conv.weight.shape[1], conv.padding) == (3, 1)


def _winograd(conv: Conv) -> Lowered:
    weights = int16_panels(winograd_columns(conv.weight, conv.stride))
    return _call(Kind.WINOGRAD, conv), {"weights": weights, "bias": conv.bias}


def _direct(conv: Conv, plan: Plan, sample: Weights | None) -> Lowered:
    call, activation = _call(Kind.DIRECT, conv), conv.activation
    columns = conv.weight.reshape(len(conv.weight), -1)
    if sample is None:
        return call, {"weights": int16_panels(columns, conv.bias)} | _activation(activation)
    if activation:
        # Free, since the kernel scales each channel here anyway.
        gains = balancing_gains(columns, sample)
        activation = Activation(activation.scale * gains, activation.shift * gains)
        columns, sample = columns / gains, sample * gains
    signed = not activation and any(
        isinstance(step, Conv) and step.target.buffer == conv.source.buffer and not step.relu
        for step in plan.steps
    )
    call = call._replace(bits=8, zero=_SIGNED_ZERO * signed)
    return call, {"weights": int8_panels(columns, conv.bias, sample)} | _activation(activation)


def _call(kind: Kind, conv: Conv) -> KernelCall:
    return KernelCall(
        kind,
        _channels(conv.source),
        _channels(conv.target),
        _channels(conv.residual) if conv.residual else None,
        conv.weight.shape[1],
        conv.stride,
        conv.padding,
        conv.activation is not None,
        conv.pool,
        conv.relu,
    )


def _head(head: Head, maps: int) -> Lowered:
    source, target = _channels(head.source), Channels(maps, 0, len(head.bias))
    call = KernelCall(Kind.HEAD, source, target, activation=head.activation is not None)
    return call, {"weights": head.weight, "bias": head.bias} | _activation(head.activation)


def _channels(view: View) -> Channels:
    # The packed network's first buffer is the canvas.
    return Channels(view.buffer + 1, view.offset, view.channels)


def _activation(activation: Activation | None) -> dict[str, NDArray[Any]]:
    return {"scale": activation.scale, "shift": activation.shift} if activation else {}
