"""Named training recipes."""

from dataclasses import dataclass
from typing import Literal

from covidnets.training.augment import Augmentation


@dataclass(frozen=True)
class Recipe:
    optimiser: Literal["adamw", "lamb"]
    learning_rate: float
    weight_decay: float
    epochs: int
    batch_size: int
    augmentation: Augmentation
    label_smoothing: float = 0
    # Draw every patient equally often, however many slices they have.
    balance_patients: bool = False
    update_frozen_statistics: bool = False
    # Equal shares of the run train at these canvas scales; half the scale costs a quarter.
    scales: tuple[float, ...] = (1,)


RECIPES = {
    "default": Recipe(
        optimiser="adamw",
        learning_rate=4e-4,
        weight_decay=0.05,
        epochs=12,
        batch_size=16,
        augmentation=Augmentation(
            degrees=12,
            zoom=(0.85, 1.2),
            shift=0.04,
            stretch=0.08,
            trim=0.06,
            black_level=(-25, 45),
            white_level=(205, 275),
            gamma=1.25,
            blur=1.4,
            sharpen=2,
            noise=22,
        ),
        label_smoothing=0.05,
        balance_patients=True,
        scales=(0.5, 0.5, 0.625, 0.75, 1),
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
