"""What a fused-cpu engine file holds, and the checks that make it safe to hand to C++.

The file states shapes only. Every offset is worked out from them, here or in `cpu_memory`.
"""

import zlib
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from covidnets.errors import EngineError
from covidnets.files import write_atomically

FORMAT_VERSION = 3
GROUP = 32  # the kernels take channels in groups of this many
STEM_SIDE = 8  # the stem's weights are padded to this square
WINOGRAD_POINTS = {1: 36, 2: 81}  # by stride, for a tile of 4x4 pixels
CACHE_LINE = 64
# Far above any real network, and low enough that no int32 in the kernels overflows.
_MAX_SIDE, _MAX_CHANNELS, _MAX_CALLS = 8192, 16384, 2048
_METADATA_KEY = "covidnets_fused_cpu"


class Kind(IntEnum):
    STEM = 0
    DIRECT = 1
    WINOGRAD = 2
    HEAD = 3


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


class Channels(NamedTuple):
    """A range of the channels of one buffer."""

    buffer: int
    offset: int
    channels: int


class KernelCall(NamedTuple):
    kind: Kind
    source: Channels
    target: Channels
    residual: Channels | None = None
    size: int = 1
    stride: int = 1
    padding: int = 0
    activation: bool = False
    pool: bool = False
    relu: bool = False
    bits: int = 16  # of the integers that it multiplies
    zero: int = 0  # with 8 bits, the byte that stands for an input of 0

    @property
    def views(self) -> list[Channels]:
        return [self.source, self.target, *([self.residual] if self.residual else [])]

    def parameter_bytes(self) -> dict[str, int]:
        """The room for each parameter, in the order of the file and of kernels/call.h."""
        inputs, outputs = self.source.channels, self.target.channels
        depth, columns = self.size**2 * inputs, outputs
        scale = shift = inputs * self.activation
        if self.kind == Kind.STEM:
            depth, scale, shift = STEM_SIDE**2, self.size**2 * outputs, 1
        elif self.kind == Kind.WINOGRAD:
            depth, columns = inputs, WINOGRAD_POINTS[self.stride] * outputs
        # A packed column also holds a term, a unit and a bias.
        weights = (
            inputs * outputs if self.kind == Kind.HEAD else (depth * self.bits // 32 + 3) * columns
        )
        bias = outputs if self.kind in (Kind.WINOGRAD, Kind.HEAD) else 0
        words = {"weights": weights, "bias": bias, "scale": scale, "shift": shift}
        return {name: 4 * count + -4 * count % CACHE_LINE for name, count in words.items()}


_Layout = tuple[tuple[Shape, ...], tuple[KernelCall, ...], bool]


@dataclass(frozen=True)
class PackedNetwork:
    """The first buffer is the canvas, and the last holds the activation maps."""

    buffers: tuple[Shape, ...]
    calls: tuple[KernelCall, ...]
    parameters: NDArray[np.uint8]
    opacity: bool  # whether the last map is the opacity's

    def __post_init__(self) -> None:
        _require(2 <= len(self.calls) <= _MAX_CALLS, "number of calls")
        _require(len(self.buffers) <= len(self.calls) + 1, "number of buffers")
        for height, width, channels in self.buffers:
            _require(0 < min(height, width) <= max(height, width) <= _MAX_SIDE, "size")
            _require(0 < channels <= _MAX_CHANNELS, "number of channels")
        stem, *convolutions, head = self.calls
        _require(stem.kind == Kind.STEM and head.kind == Kind.HEAD, "order of calls")
        _require(all(s.kind in (Kind.DIRECT, Kind.WINOGRAD) for s in convolutions), "kind of call")
        for call in self.calls:
            self._check_channels(call)
            self._check_window(call)
        size = sum(sum(call.parameter_bytes().values()) for call in self.calls)
        _require(self.parameters.shape == (size,) and size < 2**31, "size of parameters")

    def _check_channels(self, call: KernelCall) -> None:
        views, last = call.views, len(self.buffers) - 1
        # The canvas and the maps lie outside the arena.
        if call.kind == Kind.STEM:
            _require(views.pop(0) == (0, 0, self.buffers[0].channels) == (0, 0, 1), "input")
        if call.kind == Kind.HEAD:
            _require(views.pop(1) == (last, 0, self.buffers[last].channels), "output")
        for buffer, offset, channels in views:
            _require(0 < buffer < last, "buffer")
            _require(0 <= offset < offset + channels <= self.buffers[buffer].channels, "range")
            _require(offset % GROUP == channels % GROUP == 0, "number of channels")

    def _check_window(self, call: KernelCall) -> None:
        source, target, *residual = (self.buffers[view.buffer] for view in call.views)
        _require(0 <= call.padding < call.size <= STEM_SIDE and 0 < call.stride <= 8, "window")
        _require(call.bits == 16 or (call.bits == 8 and call.kind != Kind.WINOGRAD), "precision")
        _require(0 <= call.zero < 255, "precision")
        window = call.size, call.stride, call.padding
        if call.kind == Kind.WINOGRAD:
            _require(window in [(3, 1, 1), (3, 2, 1)], "Winograd call")
        if call.kind == Kind.HEAD:
            _require(window == (1, 1, 0), "head")
        if call.kind != Kind.DIRECT:
            _require(not call.pool and not call.residual, "fusion")
        _require(call.size == 1 or not (call.activation or call.pool), "fusion")
        sides = [((side >> call.pool) + 2 * call.padding - call.size) for side in source[:2]]
        stride = call.stride * (2 if call.kind == Kind.STEM else 1)
        _require(target[:2] == tuple(side // stride + 1 for side in sides), "output size")
        if call.residual:
            _require(residual == [target], "residual size")
            _require(call.residual.channels == call.target.channels, "residual size")

    def save(self, path: Path) -> None:
        layout = msgspec.json.encode([self.buffers, self.calls, self.opacity]).decode()
        metadata = {
            _METADATA_KEY: str(FORMAT_VERSION),
            "layout": layout,
            "crc32": _checksum(layout, self.parameters),
        }
        write_atomically(path, save({"parameters": self.parameters}, metadata))

    @classmethod
    def load(cls, path: Path) -> "PackedNetwork":
        try:
            with safe_open(path, "np") as file:
                metadata = file.metadata() or {}
                if metadata[_METADATA_KEY] != str(FORMAT_VERSION):
                    raise EngineError(f"{path} was built by another release: export it again")
                _require(file.get_slice("parameters").get_dtype() == "U8", "type of parameters")
                parameters = file.get_tensor("parameters")
            _require(metadata["crc32"] == _checksum(metadata["layout"], parameters), "checksum")
            buffers, calls, opacity = msgspec.json.decode(metadata["layout"], type=_Layout)
            return cls(buffers, calls, parameters, opacity)
        except OSError as error:
            raise EngineError(f"cannot read the engine {path}: {error}") from error
        except (SafetensorError, LookupError, ValueError, msgspec.DecodeError) as error:
            raise EngineError(
                f"{path} is not a whole fused-cpu engine ({error}): export it again"
            ) from error


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"unsupported {what}")


def _checksum(layout: str, parameters: NDArray[np.uint8]) -> str:
    return str(zlib.crc32(parameters.data, zlib.crc32(layout.encode())))
