"""Places a network's buffers in one small arena, and writes the call table that C++ reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covidnets.engines.cpu_network import Channels, KernelCall, PackedNetwork, Shape
from covidnets.errors import EngineError

_PIXEL_GROUP = 4  # the kernels write whole groups of pixels


class Placement(NamedTuple):
    calls: NDArray[np.int32]  # one `KernelCall` of kernels/call.h in each row
    arena_floats: int


def place(network: PackedNetwork) -> Placement:
    offsets, arena_floats = _buffer_offsets(network)
    if arena_floats >= 2**31:
        raise EngineError("the canvas is too large for the fused-cpu engine")

    def tensor(view: Channels | None) -> list[int]:
        if view is None:
            return [0] * 5
        height, width, pitch = network.buffers[view.buffer]
        return [offsets.get(view.buffer, 0) + view.offset, height, width, view.channels, pitch]

    rows, position = [], 0
    for call in network.calls:
        kind, source, target, residual, *settings = call
        rows.append([kind, *tensor(source), *tensor(target), *tensor(residual), *settings])
        for size in call.parameter_bytes().values():
            rows[-1].append(position)
            position += size
    return Placement(np.array(rows, np.int32), arena_floats)


def _buffer_offsets(network: PackedNetwork) -> tuple[dict[int, int], int]:
    """First fit, in the order of the calls. Reusing memory soon keeps it in the cache."""
    last_use = {view.buffer: i for i, call in enumerate(network.calls) for view in call.views}
    outside = {0, len(network.buffers) - 1}
    offsets: dict[int, int] = {}
    live: dict[int, range] = {}
    arena_floats = 0
    for index, call in enumerate(network.calls):
        for buffer in sorted({view.buffer for view in call.views} - outside - offsets.keys()):
            if (
                call.residual
                and call.residual.buffer in live
                and last_use[call.residual.buffer] == index
                and _can_add_in_place(network, call, buffer)
            ):
                live[buffer] = live[call.residual.buffer]
            else:
                live[buffer] = _first_gap(list(live.values()), _floats(network.buffers[buffer]))
            offsets[buffer] = live[buffer].start
            arena_floats = max(arena_floats, live[buffer].stop)
        live = {buffer: span for buffer, span in live.items() if last_use[buffer] > index}
    return offsets, arena_floats


def _can_add_in_place(network: PackedNetwork, call: KernelCall, buffer: int) -> bool:
    assert call.residual
    return (
        call.target == call.residual._replace(buffer=buffer)
        and network.buffers[buffer] == network.buffers[call.residual.buffer]
        and call.source.buffer != call.residual.buffer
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
