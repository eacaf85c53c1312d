"""Scoring a served ensemble on labelled data sets, through the same path that users take."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from covidnets.client.api import RemoteClient
from covidnets.client.results import Prediction, SliceResult
from covidnets.errors import DataError
from covidnets.protocol import HEALTHY, ModelInfo
from covidnets.scans.reading import read_slice
from covidnets.scans.sources import Source
from covidnets.training.data.folders import Mark
from covidnets.training.data.labels import classes_allowed, right_answers
from covidnets.training.data.split_file import Entry
from covidnets.training.evaluation.outcomes import Outcome, summary_of, tally
from covidnets.training.evaluation.shortcuts import PERTURBATIONS, guess_from_size, perturbed_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# A column with more values than this, such as a count or an id, makes no subgroups.
_MAX_SUBGROUPS = 12


@dataclass(frozen=True)
class Question:
    """A slice that should get a label."""

    entry: Entry
    source: Source
    mark: Mark
    truth: tuple[str, ...]
    shape: tuple[int, ...]


def list_questions(
    entries: Sequence[Entry], classes: Sequence[str], trained_on: frozenset[bytes] = frozenset()
) -> list[Question]:
    questions, seen = [], []
    for entry in entries:
        for source, mark, found in entry.folder.slices():
            if truth := right_answers(entry.folder.label, mark.shows_disease, classes):
                shape = found.slice.grey.shape if found else (0, 0)
                questions.append(Question(entry, source, mark, truth, shape))
            if found and found.digest in trained_on:
                seen.append(entry.folder.name)
    if seen:
        raise DataError(
            f"the model was trained on {len(seen)} of these slices, in {seen[0]} for one, so its "
            "score would flatter it. Give the --split that it was trained with, or other data."
        )
    return questions


def evaluate(
    client: RemoteClient,
    model: ModelInfo,
    entries: Sequence[Entry],
    questions: Sequence[Question],
    others: Sequence[Question],
    perturbed: int,
) -> dict[str, Any]:
    """`others` teach the size baseline; a sample of `perturbed` slices is changed in each way."""
    classes = model.classes
    results, studies = _classify_folders(client, model, entries)
    answers = [results[each.source.path] for each in questions]
    slices = [
        Outcome(question.entry.who, question.truth, answer.label, answer.probabilities)
        for question, answer in zip(questions, answers, strict=True)
    ]
    sources = {}
    for name in dict.fromkeys(each.entry.folder.source for each in questions):
        rows = [row for row, each in enumerate(questions) if each.entry.folder.source == name]
        errors = [
            abs(found - wanted)
            for row in rows
            if (found := answers[row].opacity_percent) is not None
            and (wanted := questions[row].mark.opacity_percent) is not None
        ]
        refused = [slices[row].label is None for row in rows if HEALTHY not in slices[row].truth]
        sources[name] = {
            "slices": tally([slices[row] for row in rows], classes),
            "studies": tally([it for entry, it in studies if entry.folder.source == name], classes),
            "ill_slices_refused": _mean(refused),
            "opacity_error": _mean(errors),
        }
    answered = [each for each in answers if each.label]
    sample = [answered[row] for row in np.random.default_rng(0).permutation(len(answered))]
    return {
        "format_version": FORMAT_VERSION,
        "model": msgspec.to_builtins(model),
        "slices": summary_of(slices, classes),
        "studies": summary_of([outcome for _, outcome in studies], classes),
        "sources": sources,
        "baselines": _baselines(questions, others),
        "subgroups": _subgroups(questions, slices),
        "perturbed_slices": len(sample[:perturbed]),
        "labels_changed": _labels_changed(client, sample[:perturbed]),
        "cases": [
            {"path": str(entry.folder.path), "truth": outcome.truth, "label": outcome.label}
            for entry, outcome in studies
        ],
    }


def _classify_folders(
    client: RemoteClient, model: ModelInfo, entries: Sequence[Entry]
) -> tuple[dict[str, SliceResult], list[tuple[Entry, Outcome]]]:
    """Whole folders are sent, since slices beyond the lungs show that a scan is complete."""
    results: dict[str, SliceResult] = {}
    studies = []
    for entry in tqdm(entries, unit=" folders", disable=None, leave=False):
        found = _classify(client, model, list(entry.folder.sources()))
        results |= {each.path: each for each in found.slices}
        verdicts = found.studies
        if any(mark.position is not None for mark in entry.folder.marks.values()):
            placed = [_placed(each, entry.folder.mark_of(each.source)) for each in found.slices]
            exams = client.judge(placed, model, per_folder=True)
            verdicts = [study for exam in exams for study in exam.studies]
        outcome = partial(Outcome, entry.who, classes_allowed(entry.folder.label, model.classes))
        # A folder whose slices were all refused has no study, and counts as wrong.
        outcomes = [outcome(each.label, each.probabilities) for each in verdicts]
        studies += [(entry, each) for each in outcomes or [outcome(None, None)]]
    return results, studies


def _classify(client: RemoteClient, model: ModelInfo, sources: Sequence[Source]) -> Prediction:
    found = client.classify(sources, study_per_folder=True)
    if found.model and found.model.id != model.id:
        raise DataError("the server was updated meanwhile: evaluate again")
    return found


def _placed(result: SliceResult, mark: Mark) -> SliceResult:
    """A picture's position is known to its table only."""
    if result.record.position is not None:
        return result
    return replace(result, record=msgspec.structs.replace(result.record, position=mark.position))


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else np.nan


def _baselines(questions: Sequence[Question], others: Sequence[Question]) -> dict[str, float]:
    asked = sum(len(each.truth) == 1 for each in questions)
    known = [each for each in (*questions, *others) if len(each.truth) == 1]
    if not asked:
        return {}
    truth = np.unique([each.truth[0] for each in known], return_inverse=True)[1]
    shapes, people = [each.shape for each in known], [each.entry.who for each in known]
    guesses = guess_from_size(np.array(shapes), truth, np.array(people), asked)
    return {
        "commonest class": float(np.bincount(truth[:asked]).max() / asked),
        "image size alone": float(np.mean(guesses == truth[:asked])),
    }


def _subgroups(questions: Sequence[Question], slices: Sequence[Outcome]) -> list[dict[str, Any]]:
    """By class too, since a shortcut shows where a class meets an unusual value."""
    groups = defaultdict(list)
    for question, outcome in zip(questions, slices, strict=True):
        for column, value in question.entry.extra.items():
            groups[column, value, " or ".join(outcome.truth)].append(outcome)
    values = defaultdict(set)
    for column, value, _ in groups:
        values[column].add(value)
    if varied := [column for column in values if len(values[column]) > _MAX_SUBGROUPS]:
        log.info("too many values to make subgroups: %s", ", ".join(varied))
    return [
        {
            "column": column,
            "value": value,
            "class": label,
            "people": len({each.person for each in own}),
            "slices": len(own),
            "accuracy": _mean([each.right for each in own]),
        }
        for (column, value, label), own in sorted(groups.items())
        if column not in varied
    ]


def _labels_changed(client: RemoteClient, sample: Sequence[SliceResult]) -> dict[str, float]:
    def read(source: Source, name: str) -> bytes:
        return perturbed_file(read_slice(source.read()).grey, PERTURBATIONS[name])

    changed = {}
    labels = {each.path: each.label for each in sample}
    for name in PERTURBATIONS if sample else ():
        log.info("%s: classifying %d", name, len(sample))
        sources = [
            Source(each.path, each.source.folder, partial(read, each.source, name))
            for each in sorted(sample, key=lambda each: each.path)
        ]
        changed[name] = _mean(
            [it.label != labels[it.path] for it in client.classify(sources).slices]
        )
    return changed
