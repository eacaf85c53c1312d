"""Named training recipes."""

from dataclasses import dataclass, replace
from typing import Literal

from covidnets.training.augment.acquisition import Augmentation


@dataclass(frozen=True)
class Recipe:
    optimiser: Literal["adamw", "lamb"]
    learning_rate: float
    weight_decay: float
    epochs: float
    batch_size: int
    augmentation: Augmentation
    label_smoothing: float = 0
    # Keep large sources, classes and people from drowning out small ones.
    balance: bool = False
    # Of this many unmarked slices of an ill patient, only the most suspicious must look ill.
    # With 1, every slice is taken at face value.
    bag_size: int = 1
    # The chances that a clear slice is given part of a real lesion, a mass or an airless part, and
    # that a basal one is given the top of a diaphragm. The data set must have lesion masks.
    real_lesions: float = 0
    masses: float = 0
    airless_parts: float = 0
    domes: float = 0
    # With more than 0, each slice is varied twice, and in the end unequal answers cost this much.
    consistency: float = 0
    # With 0, or without such labels, the network gets no opacity output.
    opacity_weight: float = 0
    # Smoothing leaves a network too unsure, which a fitted temperature undoes.
    fit_temperature: bool = False
    update_frozen_statistics: bool = False
    # Equal shares of the run train at these canvas scales; half the scale costs a quarter.
    scales: tuple[float, ...] = (1,)

    @property
    def views(self) -> int:
        return 2 if self.consistency else 1

    @property
    def lesion_chances(self) -> tuple[float, float, float]:
        return self.real_lesions, self.masses, self.airless_parts

    def for_fine_tuning(self) -> "Recipe":
        """Small canvases and large steps would undo what a trained network knows."""
        return replace(self, learning_rate=self.learning_rate / 2, scales=(1,))


RECIPES = {
    "default": Recipe(
        optimiser="adamw",
        learning_rate=5e-4,
        weight_decay=0.05,
        epochs=14,
        batch_size=24,
        augmentation=Augmentation(
            degrees=8,
            zoom=(0.9, 1.13),
            shift=0.04,
            stretch=0.12,
            reshape=0.5,
            rewindow=0.6,
            warp=0.012,
            trim=0.05,
            black_level=(-15, 15),
            white_level=(240, 270),
            gamma=1.2,
            blur=1.3,
            sharpen=1,
            noise=13,
            local_contrast=0.12,
            resave=0.5,
        ),
        label_smoothing=0.05,
        balance=True,
        bag_size=2,
        real_lesions=0.2,
        masses=0.15,
        airless_parts=0.06,
        domes=0.45,
        consistency=2,
        opacity_weight=5,
        fit_temperature=True,
        scales=(0.5, 0.625, 0.75, 0.875, 1),
    ),
    # The paper gives the optimiser, its rate and the frozen layers. The rest is our choice.
    "paper": Recipe(
        optimiser="lamb",
        learning_rate=3e-4,
        weight_decay=0,
        epochs=100,
        batch_size=32,
        augmentation=Augmentation(),
        update_frozen_statistics=True,
    ),
}
