"""Each step's batch: which slices it holds, and how they are varied."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from covidnets.errors import UsageError
from covidnets.imaging.screen import ScreenLimits, passes
from covidnets.training import ranks
from covidnets.training.augment.acquisition import augment
from covidnets.training.augment.draws import Draws
from covidnets.training.data.examples import Examples, Targets
from covidnets.training.recipes import Recipe

# A source's class counts as this power of its number of slices.
_SOURCE_POWER = 0.75


class Batch(NamedTuple):
    images: Tensor  # [slices, views, height, width]
    targets: Targets


class Feed:
    """Keeps the slices on the device. A batch depends only on the seed, the step and the rank."""

    def __init__(self, examples: Examples, recipe: Recipe, seed: int, device: torch.device) -> None:
        self._recipe, self._seed = recipe, seed
        self._rows = _rows_by_step(examples, recipe, seed).to(device)
        self._canvases, self._boxes = examples.canvases.to(device), examples.boxes.to(device)
        self._targets = Targets(*(column.to(device) for column in examples.targets))
        self._rng = torch.Generator(device)

    def __len__(self) -> int:
        return len(self._rows)

    def scale(self, step: int) -> float:
        return self._recipe.scales[step * len(self._recipe.scales) // len(self)]

    def batch(self, step: int) -> Batch:
        rank, world, recipe = ranks.rank(), ranks.world_size(), self._recipe
        self._rng.manual_seed((self._seed * len(self) + step) * world + rank)
        # Neighbours stay in one process, since they may be a bag.
        rows, scale = self._rows[step].tensor_split(world)[rank], self.scale(step)
        images = augment(
            self._canvases[rows],
            self._boxes[rows],
            recipe.augmentation,
            scale,
            Draws(len(rows), self._rng),
            twice=recipe.consistency > 0 and step >= (1 - recipe.consistency_share) * len(self),
        )
        return Batch(images, self._targets.of(rows))


def _rows_by_step(examples: Examples, recipe: Recipe, seed: int) -> Tensor:
    rng = torch.Generator().manual_seed(seed)
    size = min(recipe.batch_size, len(examples))
    # Batch norm needs more than one value per channel.
    if size < 2 * ranks.world_size():
        raise UsageError("the batch size must give each process two slices or more")
    drawn = max(int(len(examples) * recipe.epochs), size)
    if recipe.balance:
        order = torch.multinomial(_weights(examples, recipe), drawn, True, generator=rng)
    else:
        rounds = range(math.ceil(recipe.epochs))
        order = torch.cat([torch.randperm(len(examples), generator=rng) for _ in rounds])
    order = _with_bags(order, examples.targets.bags, recipe.bag_size, rng)
    return order[: drawn // size * size].view(-1, size)


def _weights(examples: Examples, recipe: Recipe) -> Tensor:
    """Classes fill equal shares of the batches. In each, large sources and people count less."""
    answers, in_bag = examples.targets.classes, examples.targets.bags >= 0
    kinds = _numbered(_numbered(examples.sources), *answers.T)
    people = _numbered(kinds, examples.people)
    weights = people.bincount()[people] ** -0.5
    weights *= (kinds.bincount() ** _SOURCE_POWER / kinds.bincount(weights))[kinds]
    # The server shows the networks nothing that the screen turns away, but the screen can err.
    weights[[not passes(each.measures, ScreenLimits()) for each in examples.prepared]] *= 0.3
    shares = answers / answers.sum(1, keepdim=True)
    weights *= shares @ (1 / (weights @ shares))
    # Drawing one slice of a bag brings others, which teach less.
    return torch.where(in_bag, weights * recipe.bag_size**-0.75, weights)


def _numbered(*columns: ArrayLike) -> Tensor:
    """The same number for rows that agree in every column."""
    rows = np.stack([np.asarray(column) for column in columns], 1)
    return torch.from_numpy(np.unique(rows, axis=0, return_inverse=True)[1].ravel())


def _with_bags(order: Tensor, bags: Tensor, size: int, rng: torch.Generator) -> Tensor:
    """Each slice of a bag becomes `size` slices of that bag."""
    order = order.repeat_interleave(torch.where(bags[order] < 0, 1, size))
    if size == 1:
        return order
    sorted_bags, members = bags.sort(stable=True)
    first, end = (
        torch.searchsorted(sorted_bags, bags[order], right=side) for side in (False, True)
    )
    mates = members[first + torch.randint(1 << 30, order.shape, generator=rng) % (end - first)]
    return torch.where(bags[order] < 0, order, mates)
