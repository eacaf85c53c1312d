"""NRRD volumes. pynrrd reads the header: it would hold all voxels, however many they unpack to."""

import bz2
import io
from collections.abc import Callable
from typing import Any

import nrrd  # type: ignore[import-untyped]
import numpy as np

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans import limits
from covidnets.scans.guard import damaged
from covidnets.scans.streams import ZLIB_OR_GZIP, File, OpenFiles, Part
from covidnets.scans.values import Scale
from covidnets.scans.volumes import NO_ORIENTATION, NOT_A_VOLUME, Grid, data_file, split_stored

# What turns each space into DICOM's.
_SPACES = {
    **dict.fromkeys(("left-posterior-superior", "lps"), (1, 1, 1)),
    **dict.fromkeys(("right-anterior-superior", "ras"), (-1, -1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (1, -1, 1)),
}
_CODECS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(("gzip", "gz"), ZLIB_OR_GZIP),
    **dict.fromkeys(("bzip2", "bz2"), bz2.BZ2Decompressor),
}


def split_nrrd(file: File, files: OpenFiles) -> list[Part]:
    with file.open(files) as stream:
        text = io.BytesIO(stream.read(limits.MAX_TEXT_HEADER_BYTES))
    fields = {name.replace(" ", ""): value for name, value in nrrd.read_header(text).items()}
    if len(fields.get("sizes", ())) > 3:
        raise SkippedError(NOT_A_VOLUME)
    if not {"sizes", "type", "encoding"} <= set(fields):
        raise damaged("NRRD header")
    signs, steps = _SPACES.get(fields.get("space", "").lower()), fields.get("spacedirections", ())
    origin = fields.get("spaceorigin", np.zeros(3))
    if not signs or np.shape(steps) != (3, 3) or np.shape(origin) != (3,):
        raise BadInputError(NO_ORIENTATION)
    affine = (np.vstack([steps, origin]) * signs).T
    # Reading one voxel is the public way to learn their type.
    voxel = fields | {"dimension": 1, "sizes": np.ones(1, int), "encoding": "raw"}
    voxel = {
        name: voxel[name]
        for name in ("dimension", "sizes", "encoding", "type", "endian")
        if name in voxel
    }
    grid = Grid(fields["sizes"], nrrd.read_data(voxel, io.BytesIO(bytes(8))).dtype, affine)

    encoding, skip = fields["encoding"].lower(), fields.get("byteskip", 0)
    if encoding not in ("raw", *_CODECS) or fields.get("lineskip"):
        raise BadInputError("the NRRD voxels are text or follow text: save them raw or as gzip")
    start = 0 if "datafile" in fields else text.tell()
    data = data_file(file, fields["datafile"]) if "datafile" in fields else file
    if encoding == "raw":
        offset = data.size - grid.bytes if skip == -1 else start + skip
    else:
        data, offset = data.unpacked(_CODECS[encoding], start), max(skip, 0)
    return split_stored(data, offset, grid, Scale())
