"""The interface that every engine implements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from covidnets.errors import EngineError

# Tensor names, the same in the ONNX graph, in a TensorRT plan and in Triton.
INPUT = "CANVAS"
OUTPUTS = ("LOGITS", "FEATURES", "MAPS", "OPACITY")


@dataclass(frozen=True)
class Outputs:
    """Unpacks as the three that every network has: `logits, features, maps = outputs`."""

    logits: NDArray[np.float32]  # [batch, classes]
    features: NDArray[np.float32]  # [batch, features], after average pooling
    maps: NDArray[np.float32]  # [batch, classes, rows, columns], whose means are the logits
    # [batch, 1, rows, columns], whose mean is the opaque share of the lung before it is clipped.
    opacity: NDArray[np.float32] | None = None

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        return iter((self.logits, self.features, self.maps))

    @property
    def tensors(self) -> dict[str, NDArray[np.float32]]:
        """All that this network has, by name."""
        named = zip(OUTPUTS, (*self, self.opacity), strict=True)
        return {name: values for name, values in named if values is not None}

    def rows(self, index: slice | NDArray[Any]) -> "Outputs":
        return Outputs(*(values[index] for values in self.tensors.values()))

    @classmethod
    def joined(cls, parts: Sequence["Outputs"]) -> "Outputs":
        columns = zip(*(part.tensors.values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


class Engine(Protocol):
    def run(self, canvases: NDArray[np.uint8]) -> Outputs:
        """Run one network on canvases of shape [batch, height, width]."""


def require_canvases(canvases: NDArray[Any], size: tuple[int, ...]) -> None:
    if canvases.dtype != np.uint8 or canvases.shape[1:] != size:
        raise EngineError(
            f"the engine takes uint8 canvases of shape {size} in a batch, "
            f"not {canvases.dtype} of shape {canvases.shape}"
        )
