"""Builds the fused-cpu engine: picks a kernel for each step of the plan and packs its weights."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from covidnets.engines.cpu_program import STEM_SIDE, Channels, Kind, Program, Shape, Step
from covidnets.engines.plan import Activation, Buffer, Conv, Head, Plan, Stem, View, compile_plan
from covidnets.errors import ExportError
from covidnets.export.packing import packed, winograd_columns

Parameters = dict[str, NDArray[Any]]

# Winograd with stride 2 has nine times the weights. For fewer pixels, fetching them is the slower.
_FEW_PIXELS = 256


def build(model: onnx.ModelProto, path: Path) -> None:
    lower(compile_plan(model)).save(path)


def lower(plan: Plan) -> Program:
    buffers = [Shape(plan.height, plan.width, 1)]
    buffers += [Shape(buffer.height, buffer.width, buffer.channels) for buffer in plan.buffers]
    steps, chunks = [], []
    try:
        for fused in plan.steps:
            match fused:
                case Stem():
                    step, parameters = _stem(fused)
                case Conv():
                    step, parameters = _conv(fused, plan.buffers[fused.target.buffer])
                case Head():
                    step, parameters = _head(fused, maps=len(buffers))
                    buffers.append(buffers[step.source.buffer]._replace(channels=len(fused.bias)))
            steps.append(step)
            for name, size in step.parameter_bytes().items():
                chunks.append(parameters[name].tobytes().ljust(size, b"\0") if size else b"")
        packed_bytes = np.frombuffer(b"".join(chunks), np.uint8)
        return Program(tuple(buffers), tuple(steps), packed_bytes, plan.head.opacity)
    except ValueError as error:
        raise ExportError(f"the fused-cpu engine cannot run this network: {error}") from error


def _stem(stem: Stem) -> tuple[Step, Parameters]:
    if stem.centre not in range(256):
        raise ValueError("its stem is not centred on a whole grey level")
    outputs, size, _ = stem.weight.shape
    square = np.pad(stem.weight, [(0, 0), (0, STEM_SIDE - size), (0, STEM_SIDE - size)])
    step = Step(
        Kind.STEM, Channels(0, 0, 1), _channels(stem.target), None, size, stem.stride, stem.padding
    )
    return step, {
        "weights": packed(square.reshape(outputs, -1), stem.bias + stem.inside.sum((1, 2))),
        "scale": stem.inside.transpose(1, 2, 0),
        "shift": np.array(-stem.centre, np.float32),
    }


def _conv(conv: Conv, target: Buffer) -> tuple[Step, Parameters]:
    outputs, size, _, _ = conv.weight.shape
    plain = not (conv.activation or conv.pool or conv.residual)
    pays = conv.stride == 1 or (conv.stride == 2 and target.height * target.width >= _FEW_PIXELS)
    winograd = plain and pays and (size, conv.padding) == (3, 1)
    step = Step(
        Kind.WINOGRAD if winograd else Kind.DIRECT,
        _channels(conv.source),
        _channels(conv.target),
        _channels(conv.residual) if conv.residual else None,
        size,
        conv.stride,
        conv.padding,
        conv.activation is not None,
        conv.pool,
        conv.relu,
    )
    if winograd:
        return step, {
            "weights": packed(winograd_columns(conv.weight, conv.stride)),
            "bias": conv.bias,
        }
    weights = packed(conv.weight.reshape(outputs, -1), conv.bias)
    return step, {"weights": weights} | _activation(conv.activation)


def _head(head: Head, maps: int) -> tuple[Step, Parameters]:
    target = Channels(maps, 0, len(head.bias))
    step = Step(Kind.HEAD, _channels(head.source), target, activation=head.activation is not None)
    return step, {"weights": head.weight, "bias": head.bias} | _activation(head.activation)


def _channels(view: View) -> Channels:
    # The program's first buffer is the canvas.
    return Channels(view.buffer + 1, view.offset, view.channels)


def _activation(activation: Activation | None) -> Parameters:
    return {"scale": activation.scale, "shift": activation.shift} if activation else {}
