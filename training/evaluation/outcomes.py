"""Answers beside the truth, however they were obtained, and their counts."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from covidnets.training.evaluation.metrics import NO_ANSWER, Answers, summarise


class Outcome(NamedTuple):
    """For one slice, study or patient."""

    person: str
    # Every answer that is right: several where a label only rules a class out.
    truth: tuple[str, ...]
    # Anything but a class, such as `uncertain` or None, counts as wrong.
    label: str | None
    probabilities: Mapping[str, float] | None

    @property
    def right(self) -> bool:
        return self.label in self.truth


def answers_of(outcomes: Sequence[Outcome], classes: Sequence[str]) -> Answers:
    """Only those whose class is known."""
    known = [each for each in outcomes if len(each.truth) == 1]
    unsure = dict.fromkeys(classes, 1 / len(classes))
    numbers: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    return Answers(
        np.array([numbers[each.truth[0]] for each in known]),
        np.array([numbers.get(each.label, NO_ANSWER) for each in known]),
        np.array([[(each.probabilities or unsure)[name] for name in classes] for each in known]),
        np.array([each.person for each in known]),
    )


def summary_of(outcomes: Sequence[Outcome], classes: Sequence[str]) -> dict[str, Any]:
    """Empty if nobody's class is known."""
    answers = answers_of(outcomes, classes)
    return summarise(answers, classes) if len(answers.truth) else {}


def tally(outcomes: Sequence[Outcome], classes: Sequence[str]) -> dict[str, Any]:
    """What each kind of truth was called."""
    called: dict[tuple[str, ...], Counter[str | None]] = defaultdict(Counter)
    for each in outcomes:
        called[each.truth][each.label if each.label in classes else "no answer"] += 1
    shares = [sum(row[name] for name in truth) / row.total() for truth, row in called.items()]
    return {
        "count": len(outcomes),
        "right": sum(each.right for each in outcomes),
        "mean_of_classes": float(np.mean(shares)),
        "called": {
            " or ".join(truth): {name: called[truth][name] for name in (*classes, "no answer")}
            for truth in sorted(called)
        },
    }
