"""MetaImage volumes.

The header is lines of `name = value`. The libraries for it take only paths, follow them anywhere,
and hold all voxels, however many they unpack to.
"""

import io

import numpy as np

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans import limits
from covidnets.scans.guard import damaged
from covidnets.scans.slices import Values
from covidnets.scans.streams import ZLIB_OR_GZIP, File, OpenFiles, Part
from covidnets.scans.values import Scale
from covidnets.scans.volumes import NOT_A_VOLUME, Grid, data_file, split_stored

_TYPES = {
    **{"MET_CHAR": "i1", "MET_UCHAR": "u1", "MET_SHORT": "i2", "MET_USHORT": "u2"},
    **{"MET_INT": "i4", "MET_UINT": "u4", "MET_LONG": "i4", "MET_ULONG": "u4"},
    **{"MET_LONG_LONG": "i8", "MET_ULONG_LONG": "u8", "MET_FLOAT": "f4", "MET_DOUBLE": "f8"},
}


class _Fields(dict[str, str]):
    def numbers(self, default: float | Values, *synonyms: str) -> Values:
        text = next((self[name] for name in synonyms if name in self), None)
        try:
            words = default if text is None else text.replace(",", ".").split()
            numbers = np.array(words, float).reshape(np.shape(default))
        except ValueError:
            raise damaged("MetaImage header") from None
        if not (np.abs(numbers) < 1e12).all():
            raise damaged("MetaImage header")
        return numbers

    def is_true(self, *synonyms: str) -> bool:
        return any(self.get(name, "").upper().startswith(("T", "1")) for name in synonyms)


def split_metaimage(file: File, files: OpenFiles) -> list[Part]:
    with file.open(files) as stream:
        text = io.BytesIO(stream.read(limits.MAX_TEXT_HEADER_BYTES))
    fields = _Fields()
    while "ElementDataFile" not in fields and (line := text.readline()):
        name, _, value = line.decode("utf-8-sig", "surrogateescape").partition("=")
        fields[name.strip()] = value.strip()
    if not {"ElementDataFile", "DimSize"} <= set(fields) or fields.get("ElementType") not in _TYPES:
        raise damaged("MetaImage header")
    axes = len(fields["DimSize"].split())
    if axes not in (2, 3) or fields.numbers(1, "ElementNumberOfChannels") > 1:
        raise SkippedError(NOT_A_VOLUME)
    if "BinaryData" in fields and not fields.is_true("BinaryData"):
        raise BadInputError("the MetaImage voxels are text: save them as binary data")

    directions = fields.numbers(np.eye(axes), "TransformMatrix", "Rotation", "Orientation")
    affine = np.eye(3, 4)
    affine[:axes, :axes] = directions.T * fields.numbers(
        np.ones(axes), "ElementSpacing", "ElementSize"
    )
    affine[:axes, 3] = fields.numbers(np.zeros(axes), "Offset", "Position", "Origin")
    order = ">" if fields.is_true("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
    shape = fields.numbers(np.ones(axes), "DimSize").astype(int).tolist()
    grid = Grid(shape, np.dtype(order + _TYPES[fields["ElementType"]]), affine)
    scale = Scale(
        float(fields.numbers(1, "ElementToIntensityFunctionSlope")),
        float(fields.numbers(0, "ElementToIntensityFunctionOffset")),
    )

    is_local, skip = (
        fields["ElementDataFile"].upper() == "LOCAL",
        int(fields.numbers(0, "HeaderSize")),
    )
    data = file if is_local else data_file(file, fields["ElementDataFile"])
    offset = skip if skip > 0 else text.tell() if is_local else 0
    if fields.is_true("CompressedData"):
        data, offset = data.unpacked(ZLIB_OR_GZIP, offset), 0
    elif skip == -1:
        offset = data.size - grid.bytes
    return split_stored(data, offset, grid, scale)
