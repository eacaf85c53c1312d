"""One slice as the client sends it: pixels and what is needed to show them, and nothing else."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, msgpack

from covidnets.errors import SkippedError
from covidnets.scans import limits
from covidnets.scans.codestreams import decompress
from covidnets.scans.formats import FRAME_NAME
from covidnets.scans.guard import damaged
from covidnets.scans.slices import Plane, Slice, Values
from covidnets.scans.values import Scale, checked_scale, find_scale

SCREEN_CAPTURE = "a screen capture, such as a dose report"


class Frame(Struct, frozen=True, omit_defaults=True):
    shape: tuple[int, int]
    dtype: Annotated[str, Meta(pattern=r"^([<>]([iu][248]|f[48])|\|[iu]1)\Z")]
    plane: Plane | None = None
    scale: Scale | None = None  # None for 8-bit grey levels
    colour: Annotated[float, Meta(ge=0, le=1)] = 0.0
    is_capture: bool = False  # a slice only if its values turn out to be Hounsfield units
    is_compressed: bool = False
    pixels: bytes = b""

    def __post_init__(self) -> None:
        limits.check_pixels(*self.shape)

    @classmethod
    def of(
        cls,
        values: Values,
        plane: Plane | None = None,
        scale: Scale | None = None,
        colour: float = 0.0,
    ) -> "Frame":
        rows, columns = values.shape
        return cls((rows, columns), values.dtype.str, plane, scale, colour, pixels=values.tobytes())

    @classmethod
    def decode(cls, data: bytes) -> "Frame":
        return _DECODER.decode(data)[1]

    def encode(self) -> bytes:
        data = msgpack.encode((FRAME_NAME, self))
        limits.check_slice_bytes(len(data))
        return data

    def show(self) -> Slice:
        words, plane = self._words(), self.plane or Plane()
        if self.scale is None:
            return plane.show(words.astype(np.uint8), self.colour)
        scale = (
            find_scale([words], self.scale) if self.is_capture else checked_scale(words, self.scale)
        )
        if scale is None:
            raise SkippedError(SCREEN_CAPTURE)
        return plane.show(scale.window(words))

    def _words(self) -> Values:
        dtype = np.dtype(self.dtype)
        if self.is_compressed:
            values = decompress(self.pixels, self.shape, dtype)
        else:
            values = np.frombuffer(self.pixels, dtype, len(self.pixels) // dtype.itemsize)
        if values.size != self.shape[0] * self.shape[1]:
            raise damaged("pixel data")
        return values.reshape(self.shape).astype(dtype.newbyteorder("="), copy=False)


_DECODER = msgpack.Decoder(tuple[str, Frame])
