"""Metrics as rows of text, for the terminal and for Markdown."""

import math
from collections.abc import Sequence
from typing import Any

from covidnets.text import aligned
from covidnets.training.evaluation.metrics import PER_CLASS

Summary = dict[str, Any]
Table = list[list[str]]
HEADLINE = ("accuracy", *PER_CLASS, "calibration_error")
TITLES = {"f1": "F1", "auc": "AUC", "calibration_error": "calibration error"}


def titles(names: Sequence[str]) -> list[str]:
    return [TITLES.get(name, name) for name in names]


def percent(share: float) -> str:
    return "" if math.isnan(share) else f"{100 * share:.1f}"


def with_interval(summary: Summary, name: str) -> str:
    bounds = summary["intervals"].get(name)
    return f"{percent(summary[name])} ({percent(bounds[0])}-{percent(bounds[1])})" if bounds else ""


def per_class_rows(summary: Summary) -> Table:
    return [
        [label, *(percent(found[name]) for name in PER_CLASS)]
        for label, found in summary.get("per_class", {}).items()
    ]


def evaluation_text(report: dict[str, Any]) -> str:
    sources = report["sources"]
    tables = [
        headline_rows({level: report[level] for level in ("slices", "studies")}),
        [["slices, %", *titles(PER_CLASS)], *per_class_rows(report["slices"])],
        [
            [
                "source",
                "slices right, %",
                "mean of classes",
                "studies right",
                "ill slices refused, %",
                "opacity error",
            ],
            *([name, *_source_row(found)] for name, found in sources.items()),
        ],
        *(
            called_rows(level, {name: found[level] for name, found in sources.items()})
            for level in ("slices", "studies")
        ),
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
    return as_text(tables)


def _source_row(found: dict[str, Any]) -> list[str]:
    slices, studies, error = found["slices"], found["studies"], found["opacity_error"]
    return [
        percent(slices["right"] / slices["count"]),
        percent(slices["mean_of_classes"]),
        f"{studies['right']} of {studies['count']}",
        percent(found["ill_slices_refused"]),
        "" if math.isnan(error) else f"{error:.1f}",
    ]


def headline_rows(levels: dict[str, Summary]) -> Table:
    found = [each for each in levels.values() if each]
    return [
        ["% (95% interval)", *(name for name in levels if levels[name])],
        *([*titles([name]), *(with_interval(each, name) for each in found)] for name in HEADLINE),
        ["right", *(f"{each['right']} of {each['count']}" for each in found)],
        ["refused or uncertain", *(str(each["unanswered"]) for each in found)],
    ]


def called_rows(level: str, tallies: dict[str, Summary]) -> Table:
    rows = [
        (f"{source} {truth}".strip(), counts)
        for source, found in tallies.items()
        for truth, counts in found["called"].items()
    ]
    return [
        [f"{level}, called", *rows[0][1]],
        *([name, *map(str, counts.values())] for name, counts in rows),
    ]


def as_text(tables: Sequence[Table]) -> str:
    return "\n".join(
        aligned(rows, range(1, len(rows[0]))) for rows in tables if len(rows) > 1 < len(rows[0])
    )
