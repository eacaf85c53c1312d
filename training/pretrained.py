"""A network's first weights: ImageNet's, or those of an earlier checkpoint."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from covidnets.errors import DataError
from covidnets.networks.architectures import ARCHITECTURES, Network
from covidnets.networks.checkpoint import Checkpoint


def local_file(architecture: str, path: Path) -> Path:
    """`path` itself or, in a folder, `resnet50.tv_in1k.safetensors` and the like."""
    name = Path(ARCHITECTURES[architecture].parent).name
    return path / f"{name}.safetensors" if path.is_dir() else path


def parent_weights(architecture: str, local: Path | None = None) -> dict[str, Tensor]:
    parent = ARCHITECTURES[architecture].parent
    try:
        if local is None:
            from huggingface_hub import hf_hub_download

            return load_file(hf_hub_download(parent, "model.safetensors"))
        return load_file(local_file(architecture, local))
    except (OSError, SafetensorError) as error:
        raise DataError(
            f"cannot read the ImageNet weights {parent}: {error}. "
            "Give a safetensors copy of them with --pretrained."
        ) from error


def transfer(network: Network, parent: dict[str, Tensor]) -> None:
    """Copy every layer that the network shares with its parent."""
    spec = ARCHITECTURES[network.architecture]
    offered = {name.removeprefix("features."): tensor for name, tensor in parent.items()}
    for name, tensor in network.trunk.state_dict().items():
        if name.startswith(("adapter", *spec.fresh)) or name.endswith("num_batches_tracked"):
            continue
        if name not in offered or offered[name].shape != tensor.shape:
            raise DataError(f"the pretrained weights are not {spec.parent}: {name} does not match")
        tensor.copy_(offered[name])


@torch.no_grad()
def inherit(network: Network, classes: Sequence[str], earlier: Checkpoint) -> None:
    """Copy the trunk, and the classifier's row for each class that the checkpoint knows."""
    network.trunk.load_state_dict(earlier.network.trunk.state_dict())
    for row, name in enumerate(classes):
        if name in earlier.classes:
            known = earlier.classes.index(name)
            network.classifier.weight[row] = earlier.network.classifier.weight[known]
            network.classifier.bias[row] = earlier.network.classifier.bias[known]
    if network.opacity and earlier.network.opacity:
        network.opacity.load_state_dict(earlier.network.opacity.state_dict())
