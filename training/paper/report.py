"""The tables and figures of `covidnets reproduce`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from matplotlib.figure import Figure

from covidnets.files import write_atomically
from covidnets.text import markdown
from covidnets.training.evaluation.metrics import PER_CLASS, Answers, confusion, roc
from covidnets.training.evaluation.tables import (
    HEADLINE,
    per_class_rows,
    percent,
    titles,
    with_interval,
)
from covidnets.training.paper.published import BASELINE_OF, ENSEMBLES, NETWORKS, PUBLISHED, TASKS

FORMAT_VERSION = 1
Results = dict[str, dict[str, Any]]


def draw_task(answers: dict[str, Answers], classes: Sequence[str], folder: Path) -> None:
    matrices = Figure((3 * len(answers), 3.2), layout="constrained")
    for axes, (name, found) in zip(
        matrices.subplots(1, len(answers), squeeze=False)[0], answers.items(), strict=True
    ):
        counts = confusion(found)[:, :-1]
        axes.imshow(counts / counts.sum(1, keepdims=True).clip(1), cmap="Blues", vmin=0, vmax=1.6)
        for row, line in enumerate(counts):
            for column, count in enumerate(line):
                axes.text(column, row, str(count), ha="center", va="center")
        axes.set_xticks(range(len(classes)), classes)
        axes.set_yticks(range(len(classes)), classes)
        axes.set(title=name, xlabel="called", ylabel="truth")
    matrices.savefig(folder / "confusion.png")

    curves = Figure((4 * len(classes), 4), layout="constrained")
    for index, axes in enumerate(curves.subplots(1, len(classes), squeeze=False)[0]):
        for name, found in answers.items():
            axes.plot(*roc(found.truth == index, found.probabilities[:, index]), label=name)
        axes.set(title=classes[index], xlabel="1 - specificity", ylabel="sensitivity")
        axes.legend(loc="lower right")
    curves.savefig(folder / "roc.png")


def write_report(results: Results, costs: Results, output: Path) -> None:
    parts = [
        "# COVID-Nets, reproduced\n",
        "Figures are percentages and macro averages on the test patients; brackets give 95% "
        "intervals from resampling people. The paper's test patients are not known, so its split "
        "differs.\n",
    ]
    for task in TASKS:
        parts += [
            f"## {task}\n",
            *(_task(task, results[task]) if task in results else ["Not run.\n"]),
        ]
    rows = [
        [name, f"{cost['parameters']:,}", f"{cost['latency_ms']:.1f}", cost["device"]]
        for name, cost in costs.items()
    ]
    parts += [
        "## Do the COVID-Nets beat their baselines?\n",
        markdown([["network", "parameters", "PyTorch ms per slice", "on"], *rows]),
        *(_claim(network, baseline, results, costs) for network, baseline in BASELINE_OF.items()),
    ]
    write_atomically(output / "report.md", "\n".join(parts))
    document = {
        "format_version": FORMAT_VERSION,
        "tasks": results,
        "costs": costs,
    }
    write_atomically(output / "results.json", msgspec.json.format(msgspec.json.encode(document)))


def _task(task: str, models: Results) -> list[str]:
    trained = [name for name in models if name in NETWORKS]
    parts = ["".join(f"- {name}: {_schedule(models[name]['training'])}\n" for name in trained)]
    for level in ("slices", "patients"):
        rows = [[level, *titles(HEADLINE)]]
        for name in (*NETWORKS, *ENSEMBLES):
            found = models.get(name, {}).get(level)
            rows.append(
                [name, *(with_interval(found, key) if found else "not run" for key in HEADLINE)]
            )
        if level == "slices" and task in PUBLISHED:
            title, figures = PUBLISHED[task]
            rows.append([title, *map(str, figures), "", ""])
        parts.append(markdown(rows))
    rows = [
        [name, *row] for name, found in models.items() for row in per_class_rows(found["slices"])
    ]
    parts.append(markdown([["slices", "class", *titles(PER_CLASS)], *rows]))
    return [*parts, f"![Confusion matrices]({task}/confusion.png)\n![ROC curves]({task}/roc.png)\n"]


def _schedule(training: dict[str, Any]) -> str:
    text = "{epochs} epochs of {optimiser} at {learning_rate:g} in batches of {batch_size}"
    start = "a trained checkpoint" if "started_from" in training else "ImageNet weights"
    return f"{text.format(**training['recipe'])}, from {start}"


def _claim(network: str, baseline: str, results: Results, costs: Results) -> str:
    pairs = {
        task: (models[network]["slices"], models[baseline]["slices"])
        for task, models in results.items()
        if network in models and baseline in models
    }
    if not pairs:
        return f"- {network} against {baseline}: not run.\n"
    leads = {task: ours["accuracy"] - theirs["accuracy"] for task, (ours, theirs) in pairs.items()}
    apart = sum(
        ours["intervals"]["accuracy"][0] > theirs["intervals"]["accuracy"][1]
        for ours, theirs in pairs.values()
    )
    cheaper = all(
        costs[network][key] < costs[baseline][key] for key in ("parameters", "latency_ms")
    )
    if not cheaper or min(leads.values()) <= 0:
        verdict = "does not hold"
    else:
        verdict = "holds" if apart == len(pairs) else "is not shown, since chance may give its lead"
    points = ", ".join(f"{percent(lead)} on {task}" for task, lead in leads.items())
    return (
        f"- {network} against {baseline}: the paper's claim {verdict}. It is "
        f"{'' if cheaper else 'not '}smaller and faster. Its lead in points of accuracy is "
        f"{points}; its interval lies wholly above the baseline's on {apart} of "
        f"{len(pairs)} tasks.\n"
    )
