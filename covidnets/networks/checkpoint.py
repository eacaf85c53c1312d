"""Checkpoints: FP16 safetensors that say what they are and what they were trained on."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from covidnets.errors import DataError, UsageError
from covidnets.files import write_atomically
from covidnets.imaging.canvas import PADDING, CanvasSize
from covidnets.networks.architectures import IMAGENET_MEAN, IMAGENET_STD, Network
from covidnets.weights import require_one_task

# Format 1 differs only in never holding an opacity output.
FORMAT_VERSION = 2
_HASHES = "training_slices"
_PIXELS = {"padding": PADDING, "mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    classes: tuple[str, ...]
    canvas: CanvasSize
    # Digests of the pixels, since file names can identify patients.
    training_slices: frozenset[bytes] = frozenset()
    # How it was trained, for readers: nothing depends on it.
    training: dict[str, Any] | None = None

    def save(self, path: Path) -> None:
        tensors = {
            name: _narrowed(name, tensor.cpu().contiguous())
            for name, tensor in self.network.state_dict().items()
        }
        hashes = [list(digest) for digest in sorted(self.training_slices)]
        tensors[_HASHES] = torch.tensor(hashes, dtype=torch.uint8)
        description = {
            "format_version": FORMAT_VERSION,
            "architecture": self.network.architecture,
            "classes": self.classes,
            "preprocessing": asdict(self.canvas) | _PIXELS,
            "training": self.training,
        }
        write_atomically(path, save(tensors, {"covidnets": json.dumps(description)}))

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with safe_open(path, "pt") as file:
                description = json.loads((file.metadata() or {})["covidnets"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if description["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise DataError(
                    f"{path} has checkpoint format {description['format_version']}, and this "
                    f"release reads formats up to {FORMAT_VERSION}: upgrade covidnets"
                )
            preprocessing = description["preprocessing"]
            if any(preprocessing[key] != value for key, value in _PIXELS.items()):
                raise DataError(f"{path} needs a padding or normalisation that is not supported")
            canvas = CanvasSize(preprocessing["height"], preprocessing["width"])
            hashes = frozenset(bytes(row) for row in tensors.pop(_HASHES).tolist())
            classes = tuple(description["classes"])
            network = Network(description["architecture"], len(classes), "opacity.bias" in tensors)
            network.load_state_dict(tensors)
        except OSError as error:
            raise DataError(f"cannot read the checkpoint {path}: {error}") from error
        except (
            SafetensorError,
            KeyError,
            TypeError,
            ValueError,
            RuntimeError,
            UsageError,
        ) as error:
            raise DataError(f"{path} is not a whole covidnets checkpoint ({error})") from error
        return cls(network.eval(), classes, canvas, hashes, description.get("training"))


def load_ensemble(paths: Sequence[Path]) -> list[Checkpoint]:
    checkpoints = [Checkpoint.load(path) for path in paths]
    require_one_task(paths, [(each.classes, astuple(each.canvas)) for each in checkpoints])
    return checkpoints


def _narrowed(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.isfinite().all():
        raise DataError(f"training diverged: {name} is not finite. Lower the learning rate.")
    # Only convolutions are large. A batch norm's variance can fall outside FP16's range.
    return tensor.half() if tensor.ndim == 4 else tensor
