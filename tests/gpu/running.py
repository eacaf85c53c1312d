"""Running the fused kernels, on the GPU or in a process that interprets them.

Triton chooses between compiling and interpreting when it is imported, so interpreting takes a
process of its own, and this module imports the kernels late.
"""

import os
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import torch

from covidnets.engines import Outputs
from covidnets.engines.fused_gpu.tiles import Tile, shipped_tiles


def start_interpreting():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)


def huge_tiles(kind, name, batch):
    """The interpreter pays for each operation, and hardly for its size."""
    return Tile(128, 512, 256, 4, 1, 255)


def shipped(architecture, batch):
    """The tiles for that batch size, whatever the real one."""
    tiles = shipped_tiles(architecture)
    return lambda kind, name, _: tiles(kind, name, batch)


def trace(plan, canvases, device, setting=None):
    """The outputs, and for each launch its kind and what every view holds after it."""
    from covidnets.engines.fused_gpu.schedule import Schedule

    schedule = Schedule(plan, device, shipped(*setting) if setting else huge_tiles)
    batch = len(canvases)
    workspace = schedule.workspace(batch)
    outputs = [torch.empty((batch, *shape), device=device) for shape in schedule.shapes[1:]]
    # Shows what was not written.
    for tensor in (*workspace.values(), *outputs):
        tensor.fill_(torch.nan)
    tensors = [torch.tensor(canvases, device=device), *outputs]
    launches = []
    for launch in schedule.launches:
        call = schedule.bind(launch, schedule.tile(launch, batch), workspace, tensors)
        with _watching(call.arguments.values()) if device == "cpu" else nullcontext():
            call()
        held = {
            view: _array(workspace[view.buffer][..., view.offset : view.offset + view.channels])
            for view in launch.views.values()
        }
        launches.append((launch.kind, held))
    return Outputs(*map(_array, outputs)), launches


def _array(tensor):
    return tensor.float().cpu().numpy().copy()


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _addresses(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size() + 1)


@contextmanager
def _watching(arguments):
    """Fail on what the interpreter forgives and a GPU does not: a stray access, or a race."""
    from triton.runtime.interpreter import interpreter_builder as builder

    # Weights are left out of the search for races, being large and never written.
    spans = [(_addresses(tensor), tensor.ndim == 4) for tensor in _tensors(arguments)]
    read, written = [np.empty(0, np.uint64)], []

    def watched(access, mask_index, seen):
        def run(*operands):
            pointers, mask = np.broadcast_arrays(operands[0].data, operands[mask_index].data)
            if (reached := pointers[mask]).size:
                ends = int(reached.min()), int(reached.max())
                owners = [changes for span, changes in spans if all(end in span for end in ends)]
                assert owners, "out of bounds"
                if any(owners) or seen is written:
                    seen.append(reached)
            return access(*operands)

        return run

    with (
        patch.object(builder, "create_masked_load", watched(builder.create_masked_load, 1, read)),
        patch.object(
            builder, "create_masked_store", watched(builder.create_masked_store, 2, written)
        ),
    ):
        yield
    stores = np.concatenate(written)
    assert len(np.unique(stores)) == len(stores), "written twice"
    assert not np.isin(np.concatenate(read), stores).any(), "read and written in one launch"
