"""From a file to its parts on the client, and from a part's bytes to a slice on the server."""

from dataclasses import replace
from functools import partial
from typing import cast

from covidnets.errors import BadInputError, RefusedError, SkippedError
from covidnets.scans import limits
from covidnets.scans.formats import HEAD_BYTES, UNKNOWN, Format, recognise
from covidnets.scans.frames import Frame
from covidnets.scans.guard import guarded
from covidnets.scans.pictures import decode_picture, for_server
from covidnets.scans.slices import Slice
from covidnets.scans.streams import File, OpenFiles, Part, read_whole

__all__ = ["Slice", "read_slice", "split"]

_PICTURES = (Format.PNG, Format.JPEG, Format.BMP, Format.WEBP)


def read_slice(data: bytes) -> Slice:
    """Decode what `Source.read` gave, or a file that holds one slice, recognised by its content.

    Raises SkippedError for what is sound but no axial CT slice, and BadInputError for the rest.
    """
    limits.check_slice_bytes(len(data))
    if (kind := recognise(data[:HEAD_BYTES])) is Format.GZIP:
        with guarded(Format.GZIP.value):
            data = read_whole(File.of("", data).unpacked(), OpenFiles())
        kind = recognise(data[:HEAD_BYTES])
    if not data:
        raise BadInputError("the file is empty")
    if kind is None:
        raise SkippedError(UNKNOWN) if data.strip(b"\0") else BadInputError("the file is all zeros")
    if kind in (Format.ZIP, Format.GZIP):
        raise BadInputError("the file is an archive: split it first, as the client does")
    with guarded(kind.value):
        if kind is Format.FRAME:
            return Frame.decode(data).show()
        if kind in _PICTURES:
            return decode_picture(data, kind).show()
        files = OpenFiles()
        ((read, header, _),) = split(File.of("", data, single=True), kind, files)
        if isinstance(read, RefusedError):
            raise read
        study, series = header.study_uid[:128] or None, header.series_uid[:128] or None
        return replace(cast(Frame, read(files)).show(), study=study, series=series)


def split(file: File, kind: Format, files: OpenFiles) -> list[Part]:
    # Each format's library takes longer to import than a picture takes to classify.
    match kind:
        case Format.DICOM:
            from covidnets.scans.dicom import split_dicom

            return split_dicom(file, files)
        case Format.NIFTI:
            from covidnets.scans.nifti import split_nifti

            return split_nifti(file, files)
        case Format.NRRD:
            from covidnets.scans.nrrd import split_nrrd

            return split_nrrd(file, files)
        case Format.METAIMAGE:
            from covidnets.scans.metaimage import split_metaimage

            return split_metaimage(file, files)
        case Format.TIFF:
            from covidnets.scans.tiff import split_tiff

            return split_tiff(file, files)
        case Format.FRAME:
            return [Part(partial(read_whole, file))]
        case Format.GZIP:
            raise BadInputError("the file is compressed twice: unpack it first")
    return [Part(lambda files: for_server(read_whole(file, files), kind))]
