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
from covidnets.training.augment.lesions import Lesions
from covidnets.training.data.examples import Examples, Targets
from covidnets.training.recipes import Recipe

# A source's class counts as this power of its number of slices.
_SOURCE_POWER = 0.75
# Drawing one slice of a bag brings others, which teach less. So it counts as this power of them.
_BAG_POWER = 0.7
# The server shows the networks nothing that the screen turns away, but the screen can err.
_REFUSED_WEIGHT = 0.3
# The class of a synthetic lesion. Without it, none is made.
_OTHER = "other"


class Batch(NamedTuple):
    images: Tensor  # [views * slices, height, width]
    targets: Targets


class Feed:
    """Keeps the slices on the device. A batch depends only on the seed, the step and the rank."""

    def __init__(self, examples: Examples, recipe: Recipe, seed: int, device: torch.device) -> None:
        self._recipe, self._seed = recipe, seed
        self._lesions = Lesions.of(examples, device) if any(recipe.lesion_chances) else None
        hosts = basal = torch.zeros(len(examples), dtype=torch.bool)
        if self._lesions:
            hosts, basal = self._lesions.hosts.chosen, self._lesions.hosts.basal
        rng = torch.Generator().manual_seed(seed)
        rows = _rows_by_step(examples, recipe, hosts, rng)
        # These stay on the CPU, so that choosing by them never waits for a GPU.
        luck = torch.rand(2, *rows.shape, generator=rng)
        kinds = torch.bucketize(luck[0], torch.tensor(recipe.lesion_chances).cumsum(0), right=True)
        # A slice's lesion, as an index into the recipe's chances. Other numbers mean none.
        self._kinds = kinds.where(hosts[rows] & ((kinds == 0) | (_OTHER in examples.classes)), -1)
        self._domes = basal[rows] & (luck[1] < recipe.domes)
        self._other = torch.tensor([name == _OTHER for name in examples.classes], device=device)
        self._rows = rows.to(device)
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
        rows, kinds, domes = (
            each[step].tensor_split(world)[rank] for each in (self._rows, self._kinds, self._domes)
        )
        canvases, targets = self._canvases[rows], self._targets.of(rows)
        self._paste(canvases, targets, rows, kinds, domes)
        images = augment(
            canvases.repeat(recipe.views, 1, 1),
            self._boxes[rows].repeat(recipe.views, 1),
            recipe.augmentation,
            self.scale(step),
            Draws(recipe.views * len(rows), self._rng),
        )
        return Batch(images, targets)

    def _paste(
        self, canvases: Tensor, targets: Targets, rows: Tensor, kinds: Tensor, domes: Tensor
    ) -> None:
        """Draw into clear slices, and give them the answers that go with it, in place."""
        if not (lesions := self._lesions):
            return
        if len(at := domes.nonzero()[:, 0].to(rows.device, non_blocking=True)):
            canvases[at] = lesions.dome(canvases[at], rows[at], Draws(len(at), self._rng))
        for kind, paste in enumerate((lesions.real, lesions.mass, lesions.airless_part)):
            if not len(at := (kinds == kind).nonzero()[:, 0].to(rows.device, non_blocking=True)):
                continue
            canvases[at], shown, opacity, donors = paste(
                canvases[at], rows[at], Draws(len(at), self._rng)
            )
            classes = self._other if donors is None else self._targets.classes[donors]
            targets.classes[at] = classes.where(shown[:, None], targets.classes[at])
            targets.opacity[at] = opacity.where(shown, targets.opacity[at])
            # The teachers saw the slice without its lesion.
            targets.taught[at] *= ~shown[:, None]


def _rows_by_step(
    examples: Examples, recipe: Recipe, hosts: Tensor, rng: torch.Generator
) -> Tensor:
    size = min(recipe.batch_size, len(examples))
    # Batch norm needs more than one value per channel.
    if size < 2 * ranks.world_size():
        raise UsageError("the batch size must give each process two slices or more")
    drawn = max(int(len(examples) * recipe.epochs), size)
    if recipe.balance:
        # Slices that may be given a lesion come more often, so that as many stay clear.
        weights = _weights(examples, recipe)
        weights[hosts] /= 1 - sum(recipe.lesion_chances)
        order = torch.multinomial(weights, drawn, True, generator=rng)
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
    refused = [not passes(each.measures, ScreenLimits()) for each in examples.prepared]
    weights[refused] *= _REFUSED_WEIGHT
    shares = answers / answers.sum(1, keepdim=True)
    weights *= shares @ (1 / (weights @ shares))
    return torch.where(in_bag, weights / recipe.bag_size**_BAG_POWER, weights)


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
