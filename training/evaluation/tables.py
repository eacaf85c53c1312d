"""Metrics as rows of text, for the terminal and for Markdown."""

import math
from collections.abc import Sequence
from typing import Any

from covidnets.text import aligned
from covidnets.training.evaluation.metrics import PER_CLASS

Summary = dict[str, Any]
HEADLINE = ("accuracy", *PER_CLASS, "calibration_error")
TITLES = {"f1": "F1", "auc": "AUC", "calibration_error": "calibration error"}


def titles(names: Sequence[str]) -> list[str]:
    return [TITLES.get(name, name) for name in names]


def percent(share: float) -> str:
    return "" if math.isnan(share) else f"{100 * share:.1f}"


def with_interval(summary: Summary, name: str) -> str:
    bounds = summary["intervals"].get(name)
    return f"{percent(summary[name])} ({percent(bounds[0])}-{percent(bounds[1])})" if bounds else ""


def per_class_rows(summary: Summary) -> list[list[str]]:
    return [
        [label, *(percent(found[name]) for name in PER_CLASS)]
        for label, found in summary["per_class"].items()
    ]


def evaluation_text(report: dict[str, Any]) -> str:
    levels = report["slices"], report["studies"]
    classes = list(report["slices"]["per_class"])
    tables: list[list[list[str]]] = [
        [
            ["% (95% interval)", "slices", "studies"],
            *(
                [*titles([name]), *(with_interval(each, name) for each in levels)]
                for name in HEADLINE
            ),
            ["right", *(f"{each['right']} of {each['count']}" for each in levels)],
            ["refused or uncertain", *(str(each["unanswered"]) for each in levels)],
        ],
        [["slices, %", *titles(PER_CLASS)], *per_class_rows(report["slices"])],
        [
            ["slices, called", *classes, "refused"],
            *(
                [label, *map(str, row)]
                for label, row in zip(classes, levels[0]["confusion"], strict=True)
            ),
        ],
        [
            ["baseline", "accuracy, %"],
            *([name, percent(x)] for name, x in report["baselines"].items()),
        ],
        [
            ["subgroup", "people", "slices", "accuracy, %"],
            *(
                [
                    f"{group['column']} {group['value']}, {group['class']}",
                    *(str(group["people"]), str(group["slices"]), percent(group["accuracy"])),
                ]
                for group in report["subgroups"]
            ),
        ],
        [
            [f"{report['perturbed_slices']} slices, after", "labels changed, %"],
            *([name, percent(share)] for name, share in report["labels_changed"].items()),
        ],
    ]
    return "\n".join(aligned(rows, range(1, len(rows[0]))) for rows in tables if len(rows) > 1)
