"""A network's launches, bound to memory and tiles."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import ceil, gcd, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covidnets.engines.fused_gpu import kernels
from covidnets.engines.fused_gpu.launches import Launch, fuse
from covidnets.engines.fused_gpu.tiles import Tile, Tiles
from covidnets.engines.plan import Buffer, Plan, View
from covidnets.errors import ExportError

# The kernels index with int32. This leaves room for masked pixels past the end.
_MAX_ELEMENTS = 2**30
_TENSOR_NAMES = "canvases", "logits", "features", "maps", "opacity"

Workspace = dict[int, Tensor]


class Pixels(NamedTuple):
    """A View in memory."""

    data: Tensor
    pitch: int  # from one pixel to the next
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class BoundLaunch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def __call__(self) -> Any:
        """Queue the kernel, and return what Triton compiled it to."""
        return self.kernel[self.grid](**self.arguments)


class Schedule:
    def __init__(self, plan: Plan, device: str, tiles: Tiles) -> None:
        self.buffers, self.device, self.tiles = plan.buffers, device, tiles
        self.launches = fuse(plan, device)
        head = self.launches[-1].arguments
        trunk, classes = self.extent(self.launches[-1]), head["classes"]
        self.shapes: list[tuple[int, ...]] = [
            (plan.height, plan.width),
            (classes,),
            (head["source"].channels,),
            (classes, trunk.height, trunk.width),
        ]
        self.shapes += [(1, trunk.height, trunk.width)] * plan.head.opacity
        self.max_batch = _MAX_ELEMENTS // max(prod(_shape(buffer)) for buffer in plan.buffers)
        if not self.max_batch:
            raise ExportError("the canvas is too large for the fused-gpu engine")

    def extent(self, launch: Launch) -> Buffer:
        """The buffer whose pixels the launch goes through."""
        return self.buffers[(launch.views.get("target") or launch.views["source"]).buffer]

    def name(self, launch: Launch) -> str:
        """Its kind, its size, and the channels that it reads and writes."""
        extent = self.extent(launch)
        order = "source", "shortcut", "earlier", "target", "reduced"
        channels = "-".join(str(launch.views[key].channels) for key in order if key in launch.views)
        return f"{launch.kind} {extent.height}x{extent.width} {channels}"

    def tile(self, launch: Launch, batch: int) -> Tile:
        return self.tiles(launch.kind, self.name(launch), batch)

    def workspace(self, batch: int) -> Workspace:
        """Memory for every buffer in use. One that is no longer read passes its memory on."""
        if batch > self.max_batch:
            raise ValueError(f"a batch of {batch} is past the kernels' index range")
        used = [{view.buffer for view in launch.views.values()} for launch in self.launches]
        last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
        workspace: Workspace = {}
        free: defaultdict[int, list[Tensor]] = defaultdict(list)
        for index, buffers in enumerate(used):
            for buffer in sorted(buffers - workspace.keys()):
                shape = batch, *_shape(self.buffers[buffer])
                if spares := free[prod(shape)]:
                    workspace[buffer] = spares.pop().view(shape)
                else:
                    workspace[buffer] = torch.empty(shape, dtype=torch.half, device=self.device)
            for buffer in sorted(buffers):
                if last_use[buffer] == index:
                    free[workspace[buffer].numel()].append(workspace[buffer])
        return workspace

    def network(self, capacity: int) -> Callable[..., None]:
        """A function that queues the network, with a workspace of its own."""
        workspace = self.workspace(capacity)

        def enqueue(*tensors: Tensor) -> None:
            for launch in self.launches:
                self.bind(launch, self.tile(launch, len(tensors[0])), workspace, tensors)()

        return enqueue

    def bind(
        self, launch: Launch, tile: Tile, workspace: Workspace, tensors: Sequence[Tensor]
    ) -> BoundLaunch:
        """`tensors` are the canvases, then the outputs."""
        extent, views, batch = self.extent(launch), launch.views, len(tensors[0])
        count = batch * extent.height * extent.width
        inputs, outputs = (
            views[key].channels if key in views else 1 for key in ("source", "target")
        )
        # Blocks of outputs are never ragged, and blocks of inputs only where `convolve` masks them.
        block_n = gcd(tile.outputs, outputs)
        block_k = min(tile.inputs, 1 << (inputs - 1).bit_length())
        grid: tuple[int, ...] = (ceil(count / tile.pixels),)
        match launch.kernel:
            case "conv":
                grid = (grid[0] * outputs // block_n,)
            case "dense":
                block_k = gcd(block_k, inputs)
                grid = (ceil(count / (tile.pixels - 2)),)
            case "head":
                block_k = gcd(block_k, inputs)
                grid = batch, 1 + inputs // block_k

        kernel = getattr(kernels, launch.kernel)
        offered: dict[str, Any] = dict(zip_longest(_TENSOR_NAMES, tensors))
        offered.update(BLOCK_M=tile.pixels, BLOCK_N=block_n, BLOCK_K=block_k)
        offered.update(STAGES=tile.stages, count=count)
        arguments = launch.arguments | {name: _pixels(workspace, views[name]) for name in views}
        arguments |= {name: offered[name] for name in kernel.arg_names if name in offered}
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
        return BoundLaunch(kernel, grid, arguments | options)


def _shape(buffer: Buffer) -> tuple[int, int, int]:
    return buffer.height, buffer.width, buffer.channels


def _pixels(workspace: Workspace, view: View) -> Pixels:
    tensor = workspace[view.buffer]
    _, height, width, pitch = tensor.shape
    data = tensor[..., view.offset : view.offset + view.channels]
    return Pixels(data, pitch, view.channels, height, width)
