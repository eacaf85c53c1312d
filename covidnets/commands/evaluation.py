"""`covidnets evaluate` and `covidnets calibrate`, on data sets or on a site's own cohort."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from covidnets.commands import Commands, add_repository, command
from covidnets.errors import DataError, UsageError
from covidnets.extras import require
from covidnets.files import write_atomically

log = logging.getLogger(__name__)

DATA_SETS = "class/patient/slice folders, or CSV tables of slices"


def add_commands(commands: Commands) -> None:
    add = _with_data(command(commands, calibrate)).add_argument
    add("--fold", type=int, default=0, help="the fold that was held out (default: 0)")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="default: beside the checkpoints, or with --labels site.calibration",
    )

    add = _with_data(command(commands, evaluate)).add_argument
    add("--fold", type=int, help="score this validation fold instead of the test side")
    add("--perturbed", type=int, default=200, metavar="N", help="slices to perturb (default: 200)")
    add("--output", type=Path, metavar="JSON", help="also write the results to this file")


def _with_data(parser: ArgumentParser) -> ArgumentParser:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help=f"{DATA_SETS}; with --labels, a folder of scans")
    add(
        "checkpoints",
        nargs="*",
        type=Path,
        metavar="CHECKPOINT",
        help="files, or a folder of them (default: the shipped pair, or with --labels the model "
        "that `predict` uses)",
    )
    add("--also", type=Path, action="append", default=[], metavar="DATA", help="one more data set")
    add(
        "--split",
        type=Path,
        action="append",
        default=[],
        metavar="CSV",
        help="one for each folder of data, as in training",
    )
    add("--leave-out", nargs="+", default=(), metavar="SOURCE", help="join the validation fold")
    add("--labels", type=Path, metavar="CSV", help="each patient's or accession number's class")
    add("--reports", type=Path, metavar="DIR", help="with --labels, write each case's report here")
    add("--url", metavar="HOST:PORT", help="a server of the model (default: a private one)")
    add_repository(parser)
    return parser


def calibrate(options: Namespace) -> None:
    """fit the study rule and its limits on held-out patients, or on a site's labelled cohort"""
    if _is_cohort(options):
        from covidnets.app import site

        refuse_to_overwrite(output := options.output or Path("site.calibration"))
        cohort = site.LabelledCohort(options.data, options.labels, options.reports)
        print(site.calibrate(cohort, options.checkpoints, options.url, options.repository, output))
        return
    if not options.checkpoints or options.url:
        raise UsageError("name the checkpoints to calibrate, or give a cohort's --labels")
    require("train")
    from covidnets.networks.checkpoint import load_ensemble
    from covidnets.training.data.data_sets import divide, of_task, read_data_sets
    from covidnets.training.data.examples import load_examples
    from covidnets.training.evaluation.calibrate import calibrate, calibration_path
    from covidnets.weights import checkpoints_in

    paths = checkpoints_in(options.checkpoints)
    refuse_to_overwrite(output := options.output or calibration_path(paths))
    first = load_ensemble(paths)[0]
    entries = of_task(read_data_sets([options.data, *options.also], options.split), first.classes)
    held_out = divide(entries, options.fold, options.leave_out).validation
    calibrate(paths, load_examples(held_out, first.classes, first.canvas, "validation")).save(
        output
    )
    print(output)


def evaluate(options: Namespace) -> None:
    """score a model through the server, on data sets or on a site's labelled cohort"""
    import msgspec

    refuse_to_overwrite(options.output)
    if _is_cohort(options):
        from covidnets.app import site

        cohort = site.LabelledCohort(options.data, options.labels, options.reports)
        report, text = site.evaluate(cohort, options.checkpoints, options.url, options.repository)
    else:
        report, text = _evaluate_data_sets(options)
    if options.output:
        write_atomically(options.output, msgspec.json.format(msgspec.json.encode(report)))
    print(text, end="")


def _evaluate_data_sets(options: Namespace) -> tuple[dict[str, Any], str]:
    require("train")
    from covidnets.app.evaluation import evaluate, list_questions
    from covidnets.app.served import served
    from covidnets.networks.checkpoint import load_ensemble
    from covidnets.training.data.data_sets import divide, of_task, read_data_sets
    from covidnets.training.evaluation.tables import evaluation_text
    from covidnets.weights import checkpoints_in

    paths = checkpoints_in(options.checkpoints)
    checkpoints = load_ensemble(paths)
    classes = checkpoints[0].classes
    entries = of_task(read_data_sets([options.data, *options.also], options.split), classes)
    scored, others = ([each for each in entries if each.test is side] for side in (True, False))
    # Whoever leaves a source out is comparing recipes, which the test side must not decide.
    if options.fold is not None or options.leave_out:
        log.info("if the calibration was fitted on this fold, its study figures are optimistic")
        sides = divide(entries, options.fold or 0, options.leave_out)
        scored, others = sides.validation, sides.training
    trained_on = frozenset().union(*(checkpoint.training_slices for checkpoint in checkpoints))
    if not (questions := list_questions(scored, classes, trained_on)):
        raise DataError(f"there are no slices of {', '.join(classes)} to score")
    with served(paths, options.url) as (client, model, _):
        known = list_questions(others, classes)
        report = evaluate(client, model, scored, questions, known, max(options.perturbed, 0))
    return report, evaluation_text(report)


def _is_cohort(options: Namespace) -> bool:
    if options.labels and (options.split or options.also or options.leave_out or options.fold):
        raise UsageError("--labels is for one folder of scans, which has no split or folds")
    if not options.labels and (options.reports or options.repository):
        raise UsageError("--reports and --repository need --labels")
    return bool(options.labels)


def refuse_to_overwrite(path: Path | None) -> None:
    if path and path.exists():
        raise UsageError(f"{path} already exists: move it, or choose another --output")
