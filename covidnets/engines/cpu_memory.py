"""Places a program's buffers in one small arena, and writes the step table that C++ reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covidnets.engines.cpu_program import Channels, Program, Shape, Step
from covidnets.errors import EngineError

_PIXEL_GROUP = 4  # the kernels write whole groups of pixels


class Placement(NamedTuple):
    steps: NDArray[np.int32]  # one `Step` of kernels/step.h in each row
    arena_floats: int


def place(program: Program) -> Placement:
    offsets, arena_floats = _buffer_offsets(program)
    if arena_floats >= 2**31:
        raise EngineError("the canvas is too large for the fused-cpu engine")

    def tensor(view: Channels | None) -> list[int]:
        if view is None:
            return [0] * 5
        height, width, pitch = program.buffers[view.buffer]
        return [offsets.get(view.buffer, 0) + view.offset, height, width, view.channels, pitch]

    rows, position = [], 0
    for step in program.steps:
        kind, source, target, residual, *settings = step
        rows.append([kind, *tensor(source), *tensor(target), *tensor(residual), *settings])
        for size in step.parameter_bytes().values():
            rows[-1].append(position)
            position += size
    return Placement(np.array(rows, np.int32), arena_floats)


def _buffer_offsets(program: Program) -> tuple[dict[int, int], int]:
    """First fit, in the order of the steps. Reusing memory soon keeps it in the cache."""
    last_use = {view.buffer: i for i, step in enumerate(program.steps) for view in step.views}
    outside = {0, len(program.buffers) - 1}
    offsets: dict[int, int] = {}
    live: dict[int, range] = {}
    arena_floats = 0
    for index, step in enumerate(program.steps):
        for buffer in sorted({view.buffer for view in step.views} - outside - offsets.keys()):
            if (
                step.residual
                and step.residual.buffer in live
                and last_use[step.residual.buffer] == index
                and _can_add_in_place(program, step, buffer)
            ):
                live[buffer] = live[step.residual.buffer]
            else:
                live[buffer] = _first_gap(list(live.values()), _floats(program.buffers[buffer]))
            offsets[buffer] = live[buffer].start
            arena_floats = max(arena_floats, live[buffer].stop)
        live = {buffer: span for buffer, span in live.items() if last_use[buffer] > index}
    return offsets, arena_floats


def _can_add_in_place(program: Program, step: Step, buffer: int) -> bool:
    assert step.residual
    return (
        step.target == step.residual._replace(buffer=buffer)
        and program.buffers[buffer] == program.buffers[step.residual.buffer]
        and step.source.buffer != step.residual.buffer
    )


def _first_gap(taken: list[range], size: int) -> range:
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if span.start - start >= size:
            break
        start = max(start, span.stop)
    return range(start, start + size)


def _floats(shape: Shape) -> int:
    pixels = shape.height * shape.width
    return (pixels + -pixels % _PIXEL_GROUP) * shape.channels
