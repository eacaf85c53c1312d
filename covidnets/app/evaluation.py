"""Scoring a served ensemble on labelled folders, through the same path that users take."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from covidnets.client.api import Client
from covidnets.client.results import Prediction
from covidnets.errors import DataError
from covidnets.networks.checkpoint import Checkpoint
from covidnets.scans.reading import read_slice
from covidnets.scans.sources import Source
from covidnets.training.data.folders import find_folders, read_folders
from covidnets.training.data.split_file import Entry, read_split
from covidnets.training.evaluation.metrics import NO_ANSWER, Answers, summarise
from covidnets.training.evaluation.shortcuts import PERTURBATIONS, guess_from_size, perturbed_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# A column with more values than this, such as a count or an id, makes no subgroups.
_MAX_SUBGROUPS = 12


@dataclass(frozen=True)
class Labelled:
    entry: Entry
    source: Source
    shape: tuple[int, ...]


def choose_slices(
    data: Path, split: Path | None, fold: int | None, checkpoints: Sequence[Checkpoint]
) -> tuple[list[Labelled], list[Labelled]]:
    """The slices to score, and the split's other training slices."""
    folders, classes = find_folders(data), checkpoints[0].classes
    entries = (
        read_split(split, folders) if split else [Entry(each, each.name, True) for each in folders]
    )
    if unknown := {entry.folder.label for entry in entries} - set(classes):
        log.info("leaving out the classes that the model lacks: %s", ", ".join(sorted(unknown)))
    entries = [entry for entry in entries if entry.folder.label in classes]
    scored = [entry for entry in entries if (entry.test if fold is None else entry.fold == fold)]
    others = [entry for entry in entries if not entry.test and (fold is None or entry.fold != fold)]
    trained_on = frozenset().union(*(checkpoint.training_slices for checkpoint in checkpoints))
    if fold is not None:
        log.info("if the calibration was fitted on this fold, its study figures are optimistic")
    if not (slices := _list_slices(scored, trained_on)):
        raise DataError(f"there are no slices of {', '.join(classes)} to score")
    return slices, _list_slices(others, frozenset())


def _list_slices(entries: Sequence[Entry], trained_on: frozenset[bytes]) -> list[Labelled]:
    entry_of = {entry.folder: entry for entry in entries}
    slices, seen = [], []
    for folder, source, found in read_folders(list(entry_of)):
        shape = found.slice.grey.shape if found else (0, 0)
        slices.append(Labelled(entry_of[folder], source, shape))
        if found and found.digest in trained_on:
            seen.append(folder.name)
    if seen:
        raise DataError(
            f"the model was trained on {len(seen)} of these slices, in {seen[0]} for one, so its "
            "score would flatter it. Give the --split that it was trained with, or other data."
        )
    return slices


def evaluate(
    client: Client,
    slices: Sequence[Labelled],
    others: Sequence[Labelled],
    classes: Sequence[str],
    perturbed: int,
) -> dict[str, Any]:
    """`others` teach the size baseline; a sample of `perturbed` slices is changed in each way."""
    prediction = _classify(client, [each.source for each in slices], "slices")
    result_of = {result.source: result for result in prediction.slices}
    results = [result_of[each.source] for each in slices]
    entries = [each.entry for each in slices]
    by_slice = _answers(entries, [(each.label, each.probabilities) for each in results], classes)

    # A folder whose slices were all refused has no study, and counts as wrong.
    entry_of = {each.source: each.entry for each in slices}
    verdicts: list[tuple[Entry, str | None, dict[str, float] | None]] = [
        (entry_of[study.slices[0].source], study.label, study.probabilities)
        for study in prediction.studies
    ]
    judged = {entry.folder for entry, _, _ in verdicts}
    folders = {entry.folder: entry for entry in entries}
    verdicts += [(entry, None, None) for folder, entry in folders.items() if folder not in judged]
    by_study = _answers([row[0] for row in verdicts], [row[1:] for row in verdicts], classes)

    known = [*slices, *others]
    guesses = guess_from_size(
        np.array([each.shape for each in known]),
        np.array([classes.index(each.entry.folder.label) for each in known]),
        np.array([each.entry.person for each in known]),
        len(slices),
    )
    answered = np.flatnonzero(by_slice.predicted != NO_ANSWER)
    sample = np.sort(np.random.default_rng(0).permutation(answered)[:perturbed])
    return {
        "format_version": FORMAT_VERSION,
        "model": msgspec.to_builtins(prediction.model),
        "slices": summarise(by_slice, classes),
        "studies": summarise(by_study, classes),
        "baselines": {
            "commonest class": float(np.bincount(by_slice.truth).max() / len(slices)),
            "image size alone": float(np.mean(guesses == by_slice.truth)),
        },
        "subgroups": _subgroups(entries, by_slice, classes),
        "perturbed_slices": len(sample),
        "labels_changed": _labels_changed(
            client, {slices[i].source: results[i].label for i in sample}
        ),
    }


def _classify(client: Client, sources: Sequence[Source], title: str) -> Prediction:
    log.info("%s: classifying %d", title, len(sources))
    with tqdm(total=len(sources), unit=" slices", disable=None, leave=False) as bar:
        return client.classify(sources, study_per_folder=True, progress=bar.update)


def _answers(
    entries: Sequence[Entry],
    given: Iterable[tuple[str | None, dict[str, float] | None]],
    classes: Sequence[str],
) -> Answers:
    labels, shares = zip(*given, strict=True)
    unknown = dict.fromkeys(classes, 1 / len(classes))
    return Answers(
        np.array([classes.index(entry.folder.label) for entry in entries]),
        np.array([classes.index(label) if label in classes else NO_ANSWER for label in labels]),
        np.array([[(row or unknown)[name] for name in classes] for row in shares]),
        np.array([entry.person for entry in entries]),
    )


def _subgroups(
    entries: Sequence[Entry], answers: Answers, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """By class too, since a shortcut shows where a class meets an unusual value."""
    groups = []
    for column in entries[0].extra:
        values = np.array([entry.extra[column] for entry in entries])
        if len(np.unique(values)) > _MAX_SUBGROUPS:
            log.info("the column %s has too many values to make subgroups", column)
            continue
        for value in np.unique(values):
            for index, label in enumerate(classes):
                own = answers[(values == value) & (answers.truth == index)]
                if len(own.truth):
                    counts = {"people": len(set(own.people)), "slices": len(own.truth)}
                    accuracy = float(np.mean(own.predicted == index))
                    groups.append(
                        {
                            "column": column,
                            "value": str(value),
                            "class": label,
                            **counts,
                            "accuracy": accuracy,
                        }
                    )
    return groups


def _labels_changed(client: Client, labels: dict[Source, str | None]) -> dict[str, float]:
    def read(source: Source, name: str) -> bytes:
        return perturbed_file(read_slice(source.read()).grey, PERTURBATIONS[name])

    changed = {}
    for name in PERTURBATIONS if labels else ():
        expected = {
            Source(source.path, source.folder, partial(read, source, name)): label
            for source, label in labels.items()
        }
        results = _classify(client, list(expected), name).slices
        changed[name] = float(np.mean([each.label != expected[each.source] for each in results]))
    return changed
