"""Named training recipes."""

from dataclasses import dataclass, replace
from typing import Literal

from covidnets.training.augment.acquisition import Augmentation
from covidnets.training.augment.painting import Painting


@dataclass(frozen=True)
class Recipe:
    optimiser: Literal["adamw", "lamb"]
    learning_rate: float
    weight_decay: float
    epochs: float
    batch_size: int
    augmentation: Augmentation
    label_smoothing: float = 0
    # Draw every patient equally often, however many slices they have.
    balance_patients: bool = False
    # How much more often than another patient a healthy one is drawn, since some get painted.
    healthy_weight: float = 1
    painting: Painting | None = None
    # Labels belong to patients: this share of an ill patient's slices may look healthy.
    clear_share: float = 0
    # At full size, each slice is shown as two unlike scanners would give it. This weighs the
    # difference between the two answers.
    consistency: float = 0
    # Smoothing and consistency leave a network too unsure, which a fitted temperature undoes.
    fit_temperature: bool = False
    update_frozen_statistics: bool = False
    # Equal shares of the run train at these canvas scales; half the scale costs a quarter.
    scales: tuple[float, ...] = (1,)

    def for_fine_tuning(self) -> "Recipe":
        """Small canvases and large steps would undo what a trained network knows."""
        return replace(self, learning_rate=self.learning_rate / 2, scales=(1,))


RECIPES = {
    "default": Recipe(
        optimiser="adamw",
        learning_rate=3e-4,
        weight_decay=0.05,
        epochs=12,
        batch_size=12,
        augmentation=Augmentation(
            degrees=12,
            zoom=(0.85, 1.2),
            shift=0.04,
            stretch=0.15,
            warp=0.025,
            trim=0.06,
            black_level=(-25, 45),
            white_level=(205, 275),
            gamma=1.25,
            blur=1.4,
            sharpen=1.5,
            noise=14,
            local_contrast=0.2,
        ),
        label_smoothing=0.05,
        balance_patients=True,
        healthy_weight=2.5,
        painting=Painting(base=0.25, apex=0.1, covid=0.22, other=0.14),
        clear_share=0.15,
        consistency=0.7,
        fit_temperature=True,
        scales=(0.625, 0.75, 0.75, 1, 1),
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
