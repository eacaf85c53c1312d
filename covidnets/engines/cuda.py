"""What the GPU engines share: pinned buffers, streams and CUDA graphs around one network."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covidnets.engines.interface import Outputs, require_canvases
from covidnets.errors import EngineError

# Queues one network on the current stream. It takes the canvases, then the outputs to fill.
Enqueue = Callable[..., None]
# The shape of one row of the canvases, then of each output.
Shapes = Sequence[tuple[int, ...]]

DEVICE = "cuda"
# Half of the largest request, so that its second half is copied while the first is computed.
CHUNK = 32


def allocate(shapes: Shapes, batch: int, pinned: bool = False) -> list[Tensor]:
    """Canvases, then outputs: on the GPU, or in host memory that it can reach by itself."""
    device = "cpu" if pinned else DEVICE
    return [
        torch.zeros(
            (batch, *shape),
            dtype=torch.float32 if index else torch.uint8,
            device=device,
            pin_memory=device != DEVICE,
        )
        for index, shape in enumerate(shapes)
    ]


def capture(enqueue: Callable[[], object], stream: torch.cuda.Stream) -> Callable[[], object]:
    """Record work as a CUDA graph, which replays on the current stream at the cost of one call."""
    # Buffers may have been filled on another stream.
    torch.cuda.synchronize()
    # Kernels are compiled and loaded on first use, which must not happen inside a capture.
    with torch.cuda.stream(stream):
        enqueue()
    graph = torch.cuda.CUDAGraph()
    # The server's other threads may call CUDA meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        enqueue()
    return graph.replay


class Lane:
    """A stream, and everything that one chunk needs while it is in flight."""

    def __init__(
        self, network: Enqueue, shapes: Shapes, capacity: int, graph_batches: Sequence[int] = ()
    ) -> None:
        self.canvas, self.capacity = shapes[0], capacity
        self._network = network
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._host = allocate(shapes, capacity, pinned=True)
        self._device = allocate(shapes, capacity)
        self._arrays = [tensor.numpy() for tensor in self._host]
        torch.cuda.synchronize()
        self._graphs = {
            batch: capture(partial(self._enqueue, batch), self._stream) for batch in graph_batches
        }

    def empty_outputs(self, batch: int) -> Outputs:
        return Outputs(*(np.empty((batch, *a.shape[1:]), a.dtype) for a in self._arrays[1:]))

    def start(self, canvases: NDArray[np.uint8]) -> None:
        self._arrays[0][: len(canvases)] = canvases
        # A larger graph also computes some stale rows, which no other row depends on.
        batch = min((batch for batch in self._graphs if batch >= len(canvases)), default=None)
        with torch.cuda.stream(self._stream):
            if batch is None:
                self._enqueue(len(canvases))
            else:
                self._graphs[batch]()

    def finish(self, outputs: Outputs) -> None:
        self._stream.synchronize()
        for output, array in zip(outputs.tensors.values(), self._arrays[1:], strict=True):
            output[:] = array[: len(output)]

    def _enqueue(self, batch: int) -> None:
        host, device = ([tensor[:batch] for tensor in side] for side in (self._host, self._device))
        device[0].copy_(host[0], non_blocking=True)
        self._network(*device)
        for target, source in zip(host[1:], device[1:], strict=True):
            target.copy_(source, non_blocking=True)


class CudaEngine:
    """Deals chunks to two lanes in turn, so that one's copies overlap the other's kernels."""

    def __init__(self, new_lane: Callable[[], Lane]) -> None:
        self._lanes = new_lane(), new_lane()
        self._lock = Lock()

    def run(self, canvases: NDArray[np.uint8]) -> Outputs:
        first = self._lanes[0]
        require_canvases(canvases, first.canvas)
        outputs = first.empty_outputs(len(canvases))
        with self._lock:
            try:
                self._fill(outputs, canvases)
            except RuntimeError as error:
                raise EngineError(f"the GPU failed: {error}") from error
        return outputs

    def _fill(self, outputs: Outputs, canvases: NDArray[np.uint8]) -> None:
        chunk = self._lanes[0].capacity
        in_flight: deque[Callable[[], None]] = deque()
        for turn, start in enumerate(range(0, len(canvases), chunk)):
            lane, rows = self._lanes[turn % len(self._lanes)], slice(start, start + chunk)
            if len(in_flight) == len(self._lanes):
                in_flight.popleft()()
            lane.start(canvases[rows])
            in_flight.append(partial(lane.finish, outputs.rows(rows)))
        for finish in in_flight:
            finish()
