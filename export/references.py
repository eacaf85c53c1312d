"""What PyTorch says about each shipped checkpoint, stored beside it so that export needs no torch.

`make references` writes the files again.
"""

from pathlib import Path

import msgspec

from covidnets.errors import DataError
from covidnets.export.outline import Outline
from covidnets.extras import require
from covidnets.files import sha256_of, write_atomically
from covidnets.imaging.canvas import CanvasSize
from covidnets.weights import FOLDER

SUFFIX = ".reference"


class Traced(msgspec.Struct, frozen=True):
    """All that an export needs of a checkpoint, apart from its weights."""

    weights_sha256: str
    classes: tuple[str, ...]
    canvas: CanvasSize
    outline: Outline
    # The gate's `Reference`, packed.
    reference: bytes
    format_version: int = 1

    @classmethod
    def by_pytorch(cls, path: Path) -> "Traced":
        require("train")
        from covidnets.export.to_onnx import outline_of, reference_for
        from covidnets.networks.checkpoint import Checkpoint

        checkpoint = Checkpoint.load(path)
        network, canvas = checkpoint.network, checkpoint.canvas
        reference = reference_for(network, canvas).packed()
        return cls(sha256_of(path), checkpoint.classes, canvas, outline_of(network), reference)

    @classmethod
    def shipped(cls, path: Path) -> "Traced | None":
        """For a shipped checkpoint, or a copy of one under any name."""
        digest = sha256_of(path)
        for file in FOLDER.rglob(f"*{SUFFIX}"):
            try:
                traced = msgspec.msgpack.decode(file.read_bytes(), type=cls)
            except msgspec.DecodeError as error:
                raise DataError(f"{file} is damaged ({error}): install covidnets again") from error
            if traced.weights_sha256 == digest:
                return traced
        return None


def write_references() -> None:
    for file in list(FOLDER.rglob(f"*{SUFFIX}")):
        file.unlink()
    for checkpoint in sorted(FOLDER.rglob("*.safetensors")):
        file = checkpoint.with_suffix(SUFFIX)
        write_atomically(file, msgspec.msgpack.encode(Traced.by_pytorch(checkpoint)))
        print(file)


if __name__ == "__main__":
    write_references()
