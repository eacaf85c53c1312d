"""The fused C++ kernels as an engine."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covidnets.engines import _kernels
from covidnets.engines.cpu_memory import place
from covidnets.engines.cpu_program import Program
from covidnets.engines.interface import Outputs, require_canvases
from covidnets.errors import EngineError


def variants() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""
    return [variant.name for variant in _kernels.supported_variants()]


class FusedCpu:
    def __init__(self, program: Program, threads: int, variant: str | None = None) -> None:
        if threads < 1:
            raise EngineError(f"an engine needs at least one thread, not {threads}")
        supported = dict(zip(variants(), _kernels.supported_variants(), strict=True))
        self.variant = variant or variants()[0]
        if self.variant not in supported:
            raise EngineError(f"this processor runs {', '.join(supported)}, but not {variant}")
        self._canvas, self._maps = program.buffers[0][:2], program.buffers[-1]
        self._opacity = program.opacity
        self._features = program.steps[-1].source.channels
        steps, arena_floats = place(program)
        try:
            self._network = _kernels.Network(
                supported[self.variant], steps, program.parameters, arena_floats, threads
            )
        except (MemoryError, RuntimeError) as error:
            raise EngineError(f"no room for an engine with {threads} threads: {error}") from error

    def run(self, canvases: NDArray[np.uint8]) -> Outputs:
        require_canvases(canvases, self._canvas)
        rows, columns, layers = self._maps
        features = np.empty((len(canvases), self._features), np.float32)
        heads = np.empty((len(canvases), layers, rows, columns), np.float32)
        self._network.run(np.ascontiguousarray(canvases), features, heads)
        maps, opacity = np.split(heads, [layers - self._opacity], axis=1)
        return Outputs(maps.mean((2, 3)), features, maps, opacity if self._opacity else None)


def load(path: Path, threads: int) -> FusedCpu:
    return FusedCpu(Program.load(path), threads)
