"""Slices decoded once, as the server would prepare them, and what a network makes of them."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from covidnets.errors import DataError
from covidnets.imaging.canvas import CanvasSize
from covidnets.imaging.screen import Measures
from covidnets.networks.architectures import Network
from covidnets.training.data.split_file import Entry
from covidnets.verdict.rule import HEALTHY, Floats, Slices


@dataclass(frozen=True)
class Examples:
    """One row per slice. People and studies are numbered from 0."""

    canvases: Tensor
    boxes: Tensor
    labels: Tensor
    people: Tensor
    studies: Tensor
    # NaN for pictures.
    positions: Tensor
    digests: frozenset[bytes]
    measures: tuple[Measures, ...]
    classes: tuple[str, ...]

    @property
    def healthy(self) -> Tensor:
        return torch.tensor([name == HEALTHY for name in self.classes])[self.labels]

    def scored(self, probabilities: Floats, novelty: Floats | None = None) -> Slices:
        """As the study rule reads them, given probabilities of shape [slices, members, classes]."""
        lung = np.array([measures.lung for measures in self.measures])
        novelty = np.zeros(len(lung)) if novelty is None else novelty
        return Slices(probabilities, novelty, lung, self.positions.numpy())

    def rows_by_study(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(self.studies == study) for study in np.unique(self.studies)]


def load_examples(
    entries: Sequence[Entry], classes: Sequence[str], size: CanvasSize, purpose: str
) -> Examples:
    people: dict[str, int] = {}
    studies: dict[object, int] = {}
    rows, digests, measures = [], set(), []
    entries = [entry for entry in entries if entry.folder.label in classes]
    for entry in tqdm(
        entries, f"reading {purpose} slices", unit=" folders", disable=None, leave=False
    ):
        for found in entry.folder.readable(size):
            prepared, position = found.prepared, found.slice.position
            rows.append(
                (
                    prepared.canvas,
                    astuple(prepared.box),
                    classes.index(entry.folder.label),
                    people.setdefault(entry.person, len(people)),
                    studies.setdefault((entry.folder, found.scan), len(studies)),
                    np.nan if position is None else position,
                )
            )
            digests.add(found.digest)
            measures.append(prepared.measures)
    if missing := set(classes) - {classes[row[2]] for row in rows}:
        raise DataError(f"the {purpose} folders hold no slices of {', '.join(sorted(missing))}")
    canvases, boxes, labels, persons, groups, positions = (
        torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)
    )
    return Examples(
        canvases,
        boxes,
        labels,
        persons,
        groups,
        positions,
        frozenset(digests),
        tuple(measures),
        tuple(classes),
    )


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def score(
    network: Network, canvases: Tensor, scale: float = 1
) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Probabilities and pooled features."""
    device = best_device()
    network.eval().to(device)
    parts = []
    # On a CPU, small batches stay in the cache.
    for batch in torch.split(canvases, 256 if device.type == "cuda" else 2):
        images = batch.to(device).unsqueeze(1).float()
        if scale != 1:
            images = F.interpolate(images, scale_factor=scale, mode="bilinear", antialias=True)
        parts.append(network.features(images.squeeze(1)))
    features = torch.cat(parts)
    return network.classifier(features).double().softmax(1).cpu().numpy(), features.cpu().numpy()
