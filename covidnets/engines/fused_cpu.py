"""The fused C++ kernels as an engine."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covidnets.engines import _kernels
from covidnets.engines.cpu_memory import place
from covidnets.engines.cpu_network import PackedNetwork
from covidnets.engines.interface import Outputs, require_canvases
from covidnets.errors import EngineError


def variants() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""
    return [variant.name for variant in _kernels.supported_variants()]


class FusedCpu:
    def __init__(self, network: PackedNetwork, threads: int, variant: str | None = None) -> None:
        if threads < 1:
            raise EngineError(f"an engine needs at least one thread, not {threads}")
        supported = dict(zip(variants(), _kernels.supported_variants(), strict=True))
        self.variant = variant or variants()[0]
        if self.variant not in supported:
            raise EngineError(f"this processor runs {', '.join(supported)}, but not {variant}")
        self._canvas, self._maps = network.buffers[0][:2], network.buffers[-1]
        self._opacity = network.opacity
        self._features = network.calls[-1].source.channels
        calls, arena_floats = place(network)
        try:
            self._runner = _kernels.Runner(
                supported[self.variant], calls, network.parameters, arena_floats, threads
            )
        except (MemoryError, RuntimeError) as error:
            raise EngineError(f"no room for an engine with {threads} threads: {error}") from error

    def run(self, canvases: NDArray[np.uint8]) -> Outputs:
        require_canvases(canvases, self._canvas)
        rows, columns, layers = self._maps
        features = np.empty((len(canvases), self._features), np.float32)
        heads = np.empty((len(canvases), layers, rows, columns), np.float32)
        self._runner.run(np.ascontiguousarray(canvases), features, heads)
        maps, opacity = np.split(heads, [layers - self._opacity], axis=1)
        return Outputs(maps.mean((2, 3)), features, maps, opacity if self._opacity else None)


def load(path: Path, threads: int) -> FusedCpu:
    return FusedCpu(PackedNetwork.load(path), threads)
