"""Random numbers for a batch of images, drawn on the device that holds it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Draws:
    """Each draw has the shape [images, channels, 1, 1], or that of a whole image."""

    images: int
    rng: torch.Generator

    def uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        shares = torch.rand(self.images, channels, 1, 1, generator=self.rng, device=self.rng.device)
        return low + (high - low) * shares

    def scale(self, low: float, high: float) -> Tensor:
        """Each doubling is as likely as the next."""
        return self.uniform(math.log(low), math.log(high)).exp()

    def chance(self, probability: float, channels: int = 1) -> Tensor:
        return self.uniform(0, 1, channels) < probability

    def sometimes(self, high: float) -> Tensor:
        """Zero for half of the images."""
        return self.uniform(-high, high).clamp(min=0)

    def noise(self, size: Sequence[int], grain: int = 1, channels: int = 1) -> Tensor:
        """Gaussian noise with a deviation near 1, whose blotches are `grain` pixels wide."""
        coarse = [-(-side // grain) for side in size]
        values = torch.randn(
            self.images, channels, *coarse, generator=self.rng, device=self.rng.device
        )
        return values if grain == 1 else F.interpolate(values, list(size), mode="bicubic")
