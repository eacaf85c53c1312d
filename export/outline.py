"""A network's layers as plain data, from which its graph can be written without torch."""

from typing import Any

from msgspec import Struct

# ONNX's kernel_shape, strides and pads.
Window = dict[str, Any]


class Conv(Struct, tag=True):
    # What its tensors' names start with in the checkpoint.
    name: str
    window: Window


class BatchNorm(Struct, tag=True):
    name: str
    epsilon: float


class Relu(Struct, tag=True):
    pass


class MaxPool(Struct, tag=True):
    window: Window


class AveragePool(Struct, tag=True):
    window: Window


class Residual(Struct, tag=True):
    """The sum of two chains of layers."""

    branch: list["Layer"]
    shortcut: list["Layer"]


class Dense(Struct, tag=True):
    """Its input, with the branch's channels appended."""

    branch: list["Layer"]


Layer = Conv | BatchNorm | Relu | MaxPool | AveragePool | Residual | Dense


class Outline(Struct):
    architecture: str
    # How the three input channels are normalised.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    trunk: list[Layer]
