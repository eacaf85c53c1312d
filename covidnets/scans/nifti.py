"""NIfTI volumes, in one file or as a header and image pair."""

import re
from pathlib import PurePath
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from covidnets.errors import BadInputError
from covidnets.scans.formats import HEAD_BYTES
from covidnets.scans.streams import File, OpenFiles, Part
from covidnets.scans.values import Scale
from covidnets.scans.volumes import NO_ORIENTATION, Grid, data_file, split_stored

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
# NIfTI counts towards the patient's right and front, DICOM towards their left and back.
_TO_DICOM = np.array([[-1.0], [-1.0], [1.0]])


def split_nifti(file: File, files: OpenFiles) -> list[Part]:
    with file.open(files) as stream:
        head = stream.read(HEAD_BYTES)
    version: Any = Nifti2Header if head[4:7] in (b"n+2", b"ni2") else Nifti1Header
    header = version(head[: version.sizeof_hdr], check=False)
    magic = header["magic"].item()
    is_analyze = magic not in (version.single_magic, version.pair_magic)
    if is_analyze or not (header["sform_code"] or header["qform_code"]):
        raise BadInputError(NO_ORIENTATION)
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # Many writers leave it zero.
    mm = _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    affine = header.get_best_affine()[:3] * _TO_DICOM * mm
    grid = Grid(header.get_data_shape(), header.get_data_dtype(), affine)
    slope, intercept = header.get_slope_inter()

    offset = header.get_data_offset()
    if magic == version.single_magic:
        offset = max(offset, version.single_vox_offset)
    else:
        stem = re.sub(r"(?i)\.hdr(\.gz)?$", "", PurePath(file.path).name)
        file = data_file(file, *(stem + end for end in (".img", ".img.gz", ".IMG", ".IMG.GZ")))
        file = file.unpacked() if file.path.lower().endswith(".gz") else file
    return split_stored(file, offset, grid, Scale(slope or 1.0, intercept or 0.0))
