"""Splitting NIfTI volumes into axial slices that keep their place in the patient."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
from nibabel.nifti2 import Nifti2Header

from covidnets.scans import limits
from covidnets.scans.containers import File, Shelf, spool
from covidnets.scans.guard import read_exactly
from covidnets.scans.nifti import NiftiLayout

_BLOCK_BYTES = 16 * limits.MIB


def count_slices(file: File, shelf: Shelf) -> int:
    with file.open(shelf) as stream:
        layout = NiftiLayout(stream)
        # Compressed data shows its damage only at the end, in the checksum. No slice may be
        # classified before that has been seen.
        read_exactly(stream, layout.offset + layout.count * layout.slice_bytes - 1, 1)
        stream.read(limits.MIB)
    return layout.count


@contextmanager
def open_slices(file: File, shelf: Shelf) -> Iterator[Callable[[int], bytes]]:
    with ExitStack() as stack:
        stream = stack.enter_context(file.open(shelf))
        layout = NiftiLayout(stream)
        start, block_rows = layout.offset, layout.rows
        row_bytes = layout.slice_bytes // layout.rows
        if layout.axis != 2:
            # Each slice is strewn over the whole file. One pass regroups it into blocks, each of
            # which holds a few rows of every slice, slice after slice.
            limits.check_slice_bytes(row_bytes * layout.count)
            start, block_rows = 0, max(1, _BLOCK_BYTES // (row_bytes * layout.count))
            stream = stack.enter_context(spool(_regroup(stream, layout, block_rows)))

        def read(index: int) -> bytes:
            parts = [_header(layout, index)]
            for top in range(0, layout.rows, block_rows):
                size = min(block_rows, layout.rows - top) * row_bytes
                block = start + top * row_bytes * layout.count
                parts.append(read_exactly(stream, block + index * size, size))
            return b"".join(parts)

        yield read


def _regroup(stream: IO[bytes], layout: NiftiLayout, block_rows: int) -> Iterator[bytes]:
    plane_bytes = layout.shape[0] * layout.shape[1] * layout.dtype.itemsize
    for top in range(0, layout.rows, block_rows):
        rows = min(block_rows, layout.rows - top)
        data = read_exactly(stream, layout.offset + top * plane_bytes, rows * plane_bytes)
        block = np.frombuffer(data, layout.dtype).reshape(rows, layout.shape[1], layout.shape[0])
        yield np.moveaxis(block, 2 - layout.axis, 0).tobytes()


def _header(layout: NiftiLayout, index: int) -> bytes:
    """A fresh header, so that the volume's free-text fields stay behind."""
    affine = layout.affine[:, [*(axis for axis in range(3) if axis != layout.axis), layout.axis, 3]]
    affine[:, 3] += index * affine[:, 2]
    version: Any = Nifti2Header  # Unlike the first version, it keeps every digit.
    header = version(endianness=layout.dtype.str[0].replace("|", "<"))
    header.set_data_dtype(layout.dtype)
    header.set_data_shape((layout.columns, layout.rows, 1))
    header.set_slope_inter(layout.slope, layout.intercept)
    header.set_sform(affine, "scanner")
    header.set_data_offset(header.single_vox_offset)
    return bytes(header.binaryblock).ljust(header.single_vox_offset, b"\0")
