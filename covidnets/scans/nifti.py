"""Reading NIfTI headers, and files that hold one slice."""

import io
from typing import IO, Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans import limits
from covidnets.scans.formats import HEAD_BYTES
from covidnets.scans.guard import damaged, read_exactly
from covidnets.scans.slices import Plane, Slice, Values, is_eight_bit, lung_window

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
# NIfTI counts towards the patient's right and front, DICOM towards their left and back.
_TO_DICOM = np.array([[-1.0], [-1.0], [1.0]])


class NiftiLayout:
    """What a header says about the voxels after it. `axis` is the one from feet to head."""

    def __init__(self, stream: IO[bytes]) -> None:
        head = stream.read(HEAD_BYTES)
        version: Any = Nifti2Header if head[4:7] == b"n+2" else Nifti1Header
        header = version(head[: version.sizeof_hdr], check=False)
        shape = (*map(int, header.get_data_shape()), 1, 1)
        if min(shape) < 1:
            raise damaged("NIfTI header")
        if max(shape[3:], default=1) > 1:
            raise SkippedError("a NIfTI time series or vector field, not one CT volume")
        self.shape = shape[:3]
        self.dtype: np.dtype[Any] = header.get_data_dtype()
        if self.dtype.kind not in "iuf":
            raise SkippedError("a NIfTI file of colours or complex numbers, not a CT volume")
        self.offset = max(int(header.get_data_offset()), int(version.single_vox_offset))
        slope, intercept = header.get_slope_inter()
        self.slope, self.intercept = float(slope or 1), float(intercept or 0)

        if not header["sform_code"] and not header["qform_code"]:
            raise BadInputError("the NIfTI file is ambiguous: it does not state its orientation")
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # Many writers leave it zero.
        self.affine: Values = header.get_best_affine()
        self.affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
        steps = self.affine[:3, :3]
        self.axis = int(np.argmax(np.abs(steps[2]) / np.linalg.norm(steps, axis=0).clip(1e-30)))
        if self.shape[self.axis] > 1 and 1 in self.shape:
            self.axis = self.shape.index(1)  # One slice, which `Plane` will find is not axial.

        first, second = (axis for axis in range(3) if axis != self.axis)
        in_dicom = self.affine[:3] * _TO_DICOM
        self.plane = Plane(in_dicom[:, first], in_dicom[:, second], in_dicom[:, 3])
        self.rows, self.columns = self.shape[second], self.shape[first]
        self.count = self.shape[self.axis]
        self.slice_bytes = self.rows * self.columns * self.dtype.itemsize
        limits.check_pixels(self.rows, self.columns)
        limits.check_slice_bytes(self.slice_bytes)
        limits.check_frames(self.count)
        limits.check_volume_bytes(self.offset + self.slice_bytes * self.count)


def read_nifti(data: bytes) -> Slice:
    stream = io.BytesIO(data)
    layout = NiftiLayout(stream)
    limits.check_single(layout.count)
    stored = np.frombuffer(read_exactly(stream, layout.offset, layout.slice_bytes), layout.dtype)
    values = stored.reshape(layout.rows, layout.columns).astype(np.float32)
    values *= layout.slope
    values += layout.intercept
    # NIfTI names no modality and no unit, but only CT has values far below zero.
    if (values < -500).any():
        return layout.plane.show(lung_window(values))
    if is_eight_bit(values) and values.max() > 100:
        return layout.plane.show(np.rint(values).astype(np.uint8))
    raise SkippedError("the NIfTI values are neither Hounsfield units nor an 8-bit lung window")
