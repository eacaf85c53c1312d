"""The paper's study: four networks and two ensembles on four tasks."""

import hashlib
import io
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from covidnets.errors import DataError
from covidnets.files import sha256_of, write_atomically
from covidnets.networks.architectures import Network
from covidnets.networks.checkpoint import Checkpoint, load_ensemble
from covidnets.training import ranks
from covidnets.training.data.data_sets import of_task
from covidnets.training.data.examples import Examples, load_examples
from covidnets.training.data.labels import classes_of
from covidnets.training.data.split_file import Entry
from covidnets.training.evaluation.metrics import summarise
from covidnets.training.evaluation.outcomes import answers_of
from covidnets.training.evaluation.records import forced_outcomes
from covidnets.training.paper.published import ENSEMBLES, NETWORKS, TASKS
from covidnets.training.paper.report import draw_task, write_report
from covidnets.training.scoring import score
from covidnets.training.train import Settings, train_networks


def reproduce(
    entries: Sequence[Entry], tasks: Sequence[str], settings: Settings, output: Path
) -> None:
    """Train what `output` does not yet hold. After each task, report on all that it holds."""
    for task in tasks:
        classes = classes_of((entry.folder.label for entry in entries), TASKS[task])
        train_networks(of_task(entries, classes), classes, settings, output / task)
        with ranks.first_rank_only() as first:
            if first:
                _report(entries, output)


def _report(entries: Sequence[Entry], output: Path) -> None:
    results: dict[str, Any] = {}
    costs: dict[str, Any] = {}
    for task in TASKS:
        paths = [
            path for name in NETWORKS if (path := output / task / f"{name}.safetensors").exists()
        ]
        if not paths:
            continue
        checkpoints = load_ensemble(paths)
        classes, canvas = checkpoints[0].classes, checkpoints[0].canvas
        test = load_examples(
            [entry for entry in of_task(entries, classes) if entry.test], classes, canvas, "test"
        )
        results[task] = _score_task(paths, test)
        for path, checkpoint in zip(paths, checkpoints, strict=True):
            results[task][path.stem]["training"] = checkpoint.training
            if path.stem not in costs:
                costs[path.stem] = _cost(checkpoint.network, test)
    write_report(results, costs, output)


def _score_task(paths: Sequence[Path], test: Examples) -> dict[str, Any]:
    scores = {path.stem: _test_probabilities(path, test) for path in paths}
    for name, members in ENSEMBLES.items():
        if set(members) <= set(scores):
            scores[name] = np.mean([scores[member] for member in members], 0)
    answers = {
        name: [answers_of(each, test.classes) for each in forced_outcomes(test, found)]
        for name, found in scores.items()
    }
    draw_task({name: both[0] for name, both in answers.items()}, test.classes, paths[0].parent)
    return {
        name: {
            "slices": summarise(slices, test.classes),
            "patients": summarise(studies, test.classes),
        }
        for name, (slices, studies) in answers.items()
    }


def _test_probabilities(path: Path, test: Examples) -> NDArray[np.float64]:
    """Kept beside the checkpoint, so that resuming does not score the test patients again."""
    content = hashlib.sha256(test.canvases.numpy().data).hexdigest()[:8]
    kept = path.with_name(f"{path.stem}-{sha256_of(path)[:8]}-{content}.npy")
    if not kept.exists():
        checkpoint = Checkpoint.load(path)
        if checkpoint.training_slices & test.digests:
            raise DataError(
                f"{path} was trained on test slices: the split has a person on both sides"
            )
        buffer = io.BytesIO()
        np.save(buffer, score(checkpoint.network, test.canvases, exact=True).probabilities)
        write_atomically(kept, buffer.getvalue())
    return np.asarray(np.load(kept))


def _cost(network: Network, test: Examples) -> dict[str, Any]:
    seconds = []
    for _ in range(9):
        started = time.perf_counter()
        score(network, test.canvases[:1], exact=True)
        seconds.append(time.perf_counter() - started)
    gpu = torch.cuda.is_available()
    return {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "latency_ms": 1000 * statistics.median(seconds[2:]),
        "device": torch.cuda.get_device_name()
        if gpu
        else f"CPU, {torch.get_num_threads()} threads",
    }
