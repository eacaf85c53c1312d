"""What a network makes of canvases, in PyTorch."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covidnets.networks.architectures import Network, normalise
from covidnets.training.augment.acquisition import resized


class Scores(NamedTuple):
    probabilities: NDArray[np.float64]
    features: NDArray[np.float32]
    # The opaque share of the lung, or NaN from a network without that output.
    opacity: NDArray[np.float32]


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def quick_features(network: Network, images: Tensor) -> Tensor:
    """With the trunk in bfloat16 where the hardware has it. Emulating it is slower than FP32."""
    if images.is_cuda:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    with torch.autocast(images.device.type, torch.bfloat16, enabled=native):
        maps: Tensor = network.trunk(normalise(images))
    return maps.mean((2, 3), dtype=torch.float32)


@torch.no_grad()
def score(network: Network, canvases: Tensor, scale: float = 1, exact: bool = False) -> Scores:
    device = best_device()
    network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    # On a CPU, small batches stay in the cache.
    batches = torch.split(canvases, 256 if device.type == "cuda" else 4)
    images = (resized(batch.to(device), scale) for batch in batches)
    features = torch.cat(
        [network.features(each) if exact else quick_features(network, each) for each in images]
    )
    opacity = network.opacity(features)[:, 0] if network.opacity else features[:, 0] * torch.nan
    outputs = network.classifier(features).double().softmax(1), features, opacity.clamp(0, 1)
    return Scores(*(each.cpu().numpy() for each in outputs))
