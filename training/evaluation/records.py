"""The records that a server would give, for machines that train but have no Triton."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from covidnets.imaging.screen import ScreenLimits
from covidnets.protocol import Member, ModelInfo, SliceRecord
from covidnets.training.data.examples import Examples
from covidnets.training.evaluation.outcomes import Outcome
from covidnets.verdict.records import draft_record
from covidnets.verdict.rule import StudyRule, decide


def model_of(classes: tuple[str, ...], members: int) -> ModelInfo:
    """As much of a model as the study rule reads."""
    return ModelInfo("", 0, "", classes, (0, 0), (Member("", "", ""),) * members, None)


def records_of(
    examples: Examples,
    members: NDArray[np.float64],
    limits: ScreenLimits,
    novelty: NDArray[np.float64] | None = None,
) -> list[SliceRecord]:
    """`members` holds probabilities, as [slices, members, classes]."""
    pairs = zip(examples.slices, examples.prepared, strict=True)
    records = [draft_record(slice, prepared, "", limits) for slice, prepared in pairs]
    for row, record in enumerate(records):
        record.member_probabilities = members[row].tolist()
        record.novelty = None if novelty is None else float(novelty[row])
    return records


def forced_outcomes(
    examples: Examples, probabilities: NDArray[np.float64]
) -> tuple[list[Outcome], list[Outcome]]:
    """Of slices and of studies, as in the paper: nothing is turned away, and nothing uncertain."""
    classes, people = examples.classes, examples.people

    def outcome(row: int, truth: Sequence[str], shares: dict[str, float]) -> Outcome:
        return Outcome(str(people[row]), tuple(truth), max(shares, key=shares.__getitem__), shares)

    slices = [
        outcome(
            row, list(compress(classes, right)), dict(zip(classes, probabilities[row], strict=True))
        )
        for row, right in enumerate(examples.targets.classes.tolist())
    ]
    records = records_of(examples, probabilities[:, None], ScreenLimits())
    for record in records:
        record.status = "ok"
    studies = []
    for entry, rows in zip(examples.entries, examples.rows_by_study(), strict=True):
        verdict = decide([records[row] for row in rows], model_of(classes, 1), StudyRule())
        studies.append(outcome(rows[0], [entry.folder.label], verdict.probabilities))
    return slices, studies
