"""Each step's batch: which slices it holds, and how they are painted and varied."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from covidnets.errors import UsageError
from covidnets.training import ranks
from covidnets.training.augment.abdomens import Abdomens
from covidnets.training.augment.acquisition import augment
from covidnets.training.augment.draws import Draws
from covidnets.training.augment.painting import COVID, OTHER, paint
from covidnets.training.data.examples import Examples
from covidnets.training.recipes import Recipe


class Batch(NamedTuple):
    images: Tensor  # [slices, views, height, width]
    labels: Tensor
    # Whether the slice is an ill patient's. A painted lesion has an ill label, but is not.
    from_ill: Tensor


class Feed:
    """Keeps the slices on the device. A batch depends only on the seed, the step and the rank."""

    def __init__(self, examples: Examples, recipe: Recipe, seed: int, device: torch.device) -> None:
        if not {COVID, OTHER} & set(examples.classes):
            # With no lesion to paint, painted organs would give the healthy class away.
            recipe = replace(recipe, painting=None, healthy_weight=1)
        self._recipe, self._seed, self._classes = recipe, seed, examples.classes
        self._rows = _rows_by_step(examples, recipe, seed)
        tissue = torch.tensor([each.brightness for each in examples.measures]).float()
        # A slice in which no lung was found has no level of soft tissue.
        self._paintable = examples.healthy & (tissue > 0)
        donors = slice(None if recipe.painting and self._paintable.any() else 0)
        found = Abdomens.among(examples.canvases[donors], examples.boxes[donors], tissue[donors])
        self._abdomens = Abdomens(found.fronts.to(device))
        self._columns = [
            column.to(device)
            for column in (
                examples.canvases,
                examples.boxes,
                tissue,
                examples.labels,
                ~examples.healthy,
            )
        ]
        self._rng = torch.Generator(device)

    def __len__(self) -> int:
        return len(self._rows)

    def scale(self, step: int) -> float:
        return self._recipe.scales[step * len(self._recipe.scales) // len(self)]

    def batch(self, step: int) -> Batch:
        rank, world, rng = ranks.rank(), ranks.world_size(), self._rng
        rng.manual_seed((self._seed * len(self) + step) * world + rank)
        # Rows are picked on the host, since counting them on a GPU would make the host wait.
        picked = self._rows[step, rank::world]
        rows, clear = (
            each.to(rng.device, non_blocking=True)
            for each in (picked, self._paintable[picked].nonzero()[:, 0])
        )
        canvases, boxes, tissue, labels, from_ill = (column[rows] for column in self._columns)
        images = canvases.float()
        if (shares := self._recipe.painting) and len(clear):
            images[clear], labels[clear] = paint(
                images[clear],
                boxes[clear],
                tissue[clear],
                self._abdomens,
                self._classes,
                shares,
                Draws(len(clear), rng),
            )
        settings, draws = self._recipe.augmentation, Draws(len(rows), rng)
        scale = self.scale(step)
        twice = self._recipe.consistency > 0 and scale == 1
        return Batch(augment(images, boxes, settings, scale, draws, twice), labels, from_ill)


def _rows_by_step(examples: Examples, recipe: Recipe, seed: int) -> Tensor:
    rng = torch.Generator().manual_seed(seed)
    people, count = examples.people, len(examples.people)
    size = min(recipe.batch_size, count)
    # Batch norm needs more than one value per channel.
    if size < 2 * ranks.world_size():
        raise UsageError("the batch size must give each process two slices or more")
    drawn = max(int(count * recipe.epochs), size)
    if recipe.balance_patients:
        weights = (
            torch.where(examples.healthy, recipe.healthy_weight, 1) / people.bincount()[people]
        )
        order = torch.multinomial(weights, drawn, True, generator=rng)
    else:
        rounds = range(math.ceil(recipe.epochs))
        order = torch.cat([torch.randperm(count, generator=rng) for _ in rounds])
    return order[: drawn // size * size].view(-1, size)
