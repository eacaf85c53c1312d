"""Volumes as axial slices that keep their place in the patient."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import numpy as np
from msgspec.structs import replace

from covidnets.errors import BadInputError, SkippedError, UsageError
from covidnets.scans import limits
from covidnets.scans.anatomy import require_upright
from covidnets.scans.frames import Frame
from covidnets.scans.guard import damaged
from covidnets.scans.header import Header
from covidnets.scans.slices import Plane, Values, centre_height
from covidnets.scans.streams import CHANGED, File, OpenFiles, Part, read_exactly, spool
from covidnets.scans.values import Levels, Scale, as_grey, find_scale, window_white

SliceReader = Callable[[int], Values]

NO_ORIENTATION = "the volume is ambiguous: it does not state its orientation"
NOT_A_VOLUME = (
    "a time series, vector field, or image of colours or complex numbers, not one CT volume"
)
_BLOCK_BYTES = 16 * limits.MIB
_SAMPLED_SLICES, _SAMPLED_SIDE = 12, 128
_MAX_LABELS = 32


@dataclass(frozen=True, eq=False)
class Volume:
    """Hounsfield units in memory, indexed by slice, row and column.

    `spacing` is the distance in mm between slices, rows and columns. `axes` names the side of the
    patient that each index grows towards: Left or Right, Posterior or Anterior, Superior or
    Inferior. The default fits DICOM slices that are stacked from the feet to the head.
    """

    hounsfield: Values = field(repr=False)
    spacing: Sequence[float]
    axes: str = "SPL"
    name: str | None = None  # stands for the path in results

    def __post_init__(self) -> None:
        values = np.asarray(self.hounsfield)
        if values.ndim != 3 or values.dtype.kind not in "iuf":
            raise UsageError("a Volume takes numbers with three axes: slice, row and column")
        if np.shape(self.spacing) != (3,) or not all(0 < mm < math.inf for mm in self.spacing):
            raise UsageError("a Volume's spacing is three distances in mm, one for each axis")
        if sorted(self.axes.translate(str.maketrans("RAI", "LPS"))) != ["L", "P", "S"]:
            raise UsageError(
                "a Volume's axes are one each of L or R, P or A, and S or I, as in 'SPL'"
            )


class Grid:
    """Where voxels lie. The columns of `affine` are the steps along each axis, fastest first, and
    the origin, in mm towards the patient's left, back and head.
    """

    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any], affine: Values) -> None:
        self.shape = [*map(int, shape), 1, 1][:3]
        if min(shape, default=0) < 1 or not np.isfinite(affine).all():
            raise damaged("volume's header")
        if max(shape[3:], default=1) > 1 or dtype.kind not in "iuf" or dtype.itemsize > 8:
            raise SkippedError(NOT_A_VOLUME)
        steps = affine[:, :3]
        self.axis = int(np.argmax(np.abs(steps[2]) / np.linalg.norm(steps, axis=0).clip(1e-30)))
        if self.shape[self.axis] > 1 and 1 in self.shape:
            self.axis = self.shape.index(1)  # One slice, which `Plane` will find is not axial.
        first, second = (axis for axis in range(3) if axis != self.axis)
        self.dtype, self.count = dtype, self.shape[self.axis]
        self.rows, self.columns = self.shape[second], self.shape[first]
        self.bytes = math.prod(self.shape) * dtype.itemsize
        limits.check_pixels(self.rows, self.columns)
        limits.check_slice_bytes(self.bytes // self.count)
        limits.check_frames(self.count)
        limits.check_volume_bytes(self.bytes)

        across, down = (tuple(steps[:, axis].tolist()) for axis in (first, second))
        self._first = centre_height(float(affine[2, 3]), across, down, (self.rows, self.columns))
        self._step = float(steps[2, self.axis])
        # Tools that have lost a volume's geometry write steps of one along the axes.
        self.is_placeholder = bool(np.isin(np.abs(steps), (0, 1)).all() and not affine[:, 3].any())
        is_known = not self.is_placeholder
        thickness = abs(self._step) if is_known else None
        self.plane = Plane(across, down, None, thickness, to_scale=is_known, sided=is_known)

    def plane_of(self, index: int) -> Plane:
        return replace(self.plane, position=self._first + index * self._step)


def split_array(volume: Volume) -> list[Part]:
    values, affine = np.asarray(volume.hounsfield), np.zeros((3, 4))
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    for axis, (side, mm) in enumerate(zip(volume.axes, volume.spacing, strict=True)):
        sign, direction = divmod("LPSRAI".index(side), 3)
        affine[direction, 2 - axis] = -mm if sign else mm
    affine[0, 3] = 1  # The caller has stated the geometry, even if it looks like a placeholder.
    grid = Grid(values.shape[::-1], values.dtype, affine)
    slices = np.moveaxis(values, 2 - grid.axis, 0)
    checksums = [zlib.crc32(each.tobytes()) for each in slices]

    def read(index: int) -> Values:
        copy: Values = slices[index].copy()
        if zlib.crc32(copy.tobytes()) != checksums[index]:
            raise BadInputError(CHANGED)
        return copy

    return _parts(File.of("", b""), grid, Scale(), lambda _: nullcontext(read))


def split_stored(data: File, offset: int, grid: Grid, scale: Scale) -> list[Part]:
    """The slices of voxels that lie in `data` from `offset` on. Listing them reads none."""
    data.check_count(grid.count)
    (limits.check_slice_bytes if data.single else limits.check_volume_bytes)(offset + grid.bytes)
    if offset < 0 or (not data.packed and offset + grid.bytes > data.size):
        raise BadInputError("the file is truncated")
    return _parts(data, grid, scale, partial(_open_slices, data, offset, grid))


def data_file(header: File, name: str, *others: str) -> File:
    """The file that holds a detached header's voxels."""
    if re.fullmatch(r"LIST( .*)?|.*%\d*[di].* \d+.*", name):
        raise BadInputError("the voxels are spread over several files: save them as one")
    for each in (name, *others):
        if found := header.beside(each):
            return found
    raise BadInputError(
        "the data file that its header names is missing, or lies outside its folder"
    )


def _parts(
    data: File,
    grid: Grid,
    claimed: Scale,
    open_slices: Callable[[OpenFiles], AbstractContextManager[SliceReader]],
) -> list[Part]:
    @contextmanager
    def open_greys(_: File, files: OpenFiles) -> Iterator[SliceReader]:
        with open_slices(files) as read:
            count = min(_SAMPLED_SLICES, grid.count)
            step = max(1, max(grid.rows, grid.columns) // _SAMPLED_SIDE)
            indices = (int((each + 0.5) * grid.count / count) for each in range(count))
            sample = [read(index)[::step, ::step].copy() for index in indices]
            window = _find_window(sample, claimed)
            greys = [grid.plane.upright(window(each)) for each in sample]
            require_upright(greys, grid.is_placeholder)
            yield lambda index: window(read(index))

    def frame(index: int, files: OpenFiles) -> Frame:
        return Frame.of(files.keep(data, open_greys)(index), grid.plane_of(index))

    planes = map(grid.plane_of, range(grid.count))
    headers = (Header(thickness=plane.thickness, position=plane.position) for plane in planes)
    return [Part(partial(frame, index), header, data) for index, header in enumerate(headers)]


def _find_window(sample: list[Values], claimed: Scale) -> Callable[[Values], Values]:
    """Volumes name no modality and no unit, so a sample must show what their values are."""
    scale = find_scale(sample, claimed)
    # A window for soft tissue keeps Hounsfield units, but has cut off the lungs.
    if scale and (scale.sample(sample) < -500).any():
        return scale.window
    coarse = claimed.sample(sample)
    if len(np.unique(coarse)) <= _MAX_LABELS:
        raise SkippedError("a mask or blank volume, neither Hounsfield units nor a lung window")
    if white := window_white([each * claimed.slope + claimed.intercept for each in sample]):
        return lambda values: as_grey(values * claimed.slope + claimed.intercept, white)
    raise Levels.of(coarse).refusal("Hounsfield units or a lung window")


@contextmanager
def _open_slices(data: File, offset: int, grid: Grid, files: OpenFiles) -> Iterator[SliceReader]:
    with ExitStack() as stack:
        stream = stack.enter_context(data.open(files))
        block_rows, row_bytes = grid.rows, grid.columns * grid.dtype.itemsize
        if grid.axis != 2:
            # Each slice is strewn over the whole file. One pass regroups it into blocks, each of
            # which holds a few rows of every slice, slice after slice.
            limits.check_slice_bytes(row_bytes * grid.count)
            block_rows = max(1, _BLOCK_BYTES // (row_bytes * grid.count))
        if grid.axis != 2 or data.packed:
            blocks = _blocks(stream, offset, grid, block_rows if grid.axis != 2 else 1)
            stream, offset = stack.enter_context(spool(blocks)), 0

        def read(index: int) -> Values:
            parts = []
            for top in range(0, grid.rows, block_rows):
                size = min(block_rows, grid.rows - top) * row_bytes
                start = offset + top * row_bytes * grid.count
                parts.append(read_exactly(stream, start + index * size, size))
            values = np.frombuffer(b"".join(parts), grid.dtype).reshape(grid.rows, grid.columns)
            return values.astype(grid.dtype.newbyteorder("="), copy=False)

        yield read


def _blocks(stream: IO[bytes], offset: int, grid: Grid, planes: int) -> Iterator[bytes]:
    """A few planes of the file at a time, with the axis from feet to head as their slowest."""
    fast, middle, slow = grid.shape
    plane_bytes = grid.bytes // slow
    for first in range(0, slow, planes):
        size = min(planes, slow - first) * plane_bytes
        block = np.frombuffer(read_exactly(stream, offset + first * plane_bytes, size), grid.dtype)
        yield np.moveaxis(block.reshape(-1, middle, fast), 2 - grid.axis, 0).tobytes()
    # Compressed data shows its damage only here, in the checksum, before any slice is classified.
    stream.read(limits.MIB)
