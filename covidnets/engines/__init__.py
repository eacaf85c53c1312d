"""The interface that every engine implements."""

from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# Tensor names, the same in the ONNX graph, in a TensorRT plan and in Triton.
INPUT = "CANVAS"
OUTPUTS = ("LOGITS", "FEATURES", "MAPS")


class Outputs(NamedTuple):
    logits: NDArray[np.float32]  # [batch, classes]
    features: NDArray[np.float32]  # [batch, features], after average pooling
    maps: NDArray[np.float32]  # [batch, classes, rows, columns], whose means are the logits


class Engine(Protocol):
    def run(self, canvases: NDArray[np.uint8]) -> Outputs:
        """Run one network on canvases of shape [batch, height, width]."""


def load(name: str, path: Path, threads: int = 1) -> Engine:
    """Load a built engine. `name` is fused-cpu, fused-gpu or tensorrt."""
    engine: Engine = import_module(f"{__name__}.{name.replace('-', '_')}").load(path, threads)
    return engine
