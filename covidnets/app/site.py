"""A site's own check: scoring and calibrating the served model on a cohort with known classes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from covidnets.app.client import Client
from covidnets.app.served import served
from covidnets.client.results import NO_RESULT, ExamResult
from covidnets.errors import DataError, UsageError
from covidnets.extras import require
from covidnets.protocol import ModelInfo, SliceRecord
from covidnets.reports.output import ResultsFolder
from covidnets.scans.sources import find_sources
from covidnets.text import aligned
from covidnets.training.data.case_labels import CaseLabel, CaseLabels
from covidnets.training.evaluation.outcomes import Outcome, summary_of, tally
from covidnets.training.evaluation.tables import as_text, called_rows, headline_rows
from covidnets.verdict.fitting import Case, fit_rule, require_enough_people

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class LabelledCohort(NamedTuple):
    scans: Path
    labels: Path
    reports: Path | None = None


@dataclass(frozen=True)
class _Exam:
    """What is kept of a labelled exam."""

    label: CaseLabel
    spelt_alike: bool
    date: str
    outcome: Outcome
    records: tuple[SliceRecord, ...]
    listing: dict[str, Any]


def evaluate(
    cohort: LabelledCohort, checkpoints: Sequence[Path], url: str | None, repository: Path | None
) -> tuple[dict[str, Any], str]:
    """The figures and cases, for a JSON file and for the terminal."""
    with served(checkpoints, url, repository) as (client, model, _):
        labels = CaseLabels(cohort.labels, model.classes)
        exams = _labelled_exams(client, model, cohort, labels)
    counted = _one_for_each_patient(exams)
    outcomes = [each.outcome for each in counted.values()]
    cases = [each.listing | {"counted": counted[each.outcome.person] is each} for each in exams]
    cases.sort(key=lambda case: case["right"])
    found = {each.label for each in exams}
    missing = [each.accession or each.patient for each in labels.all if each not in found]
    report = {
        "format_version": FORMAT_VERSION,
        "model": msgspec.to_builtins(model),
        "patients": summary_of(outcomes, model.classes) | tally(outcomes, model.classes),
        "cases": cases,
        "labels_without_scans": missing,
    }
    rows: list[list[Any]] = [["patient", "accession", "truth", "verdict", "", "open"]] + [
        [
            *(case[name] for name in ("patient_id", "accession_number", "truth", "label")),
            ("right" if case["right"] else "MISS") + ", not counted" * (not case["counted"]),
            case["report"] or case["path"],
        ]
        for case in cases
    ]
    rows += [[name, "", "", "", "no scan found", ""] for name in missing]
    tables = [
        called_rows("patients", {"": report["patients"]}),
        headline_rows({"patients": summary_of(outcomes, model.classes)}),
    ]
    return report, f"{aligned(rows, ())}\n{as_text(tables)}"


def calibrate(
    cohort: LabelledCohort,
    checkpoints: Sequence[Path],
    url: str | None,
    root: Path | None,
    output: Path,
) -> str:
    """Write the calibration and, unless checkpoints are named, make `predict` use it."""
    if url:
        raise UsageError(
            "calibrating needs the model's files: run it where they are, without --url"
        )
    require("export")
    from covidnets.export.publish import export
    from covidnets.repository import Repository
    from covidnets.verdict.calibration import Calibration

    with served(checkpoints, None, root) as (client, model, served_root):
        version = next(each for each in Repository(served_root).versions() if each.model == model)
        labels = CaseLabels(cohort.labels, model.classes)
        # Before the work is done, and again for those whose scans were found.
        people = [Case((), each.truth, each.patient or each.accession) for each in labels.all]
        require_enough_people(people, model.classes)
        counted = _one_for_each_patient(_labelled_exams(client, model, cohort, labels)).values()
        earlier = Calibration.of(version)
    fit = fit_rule([Case(it.records, it.outcome.truth, it.outcome.person) for it in counted], model)
    weights = tuple(member.weights_sha256 for member in model.members)
    replace(earlier, rule=fit.rule, validation=fit.figures, weights=weights).save(output)
    before = sum(each.outcome.right for each in counted)
    lines = [
        f"Of {len(counted)} patients, {before} were right before. Cross-validated, the new rule "
        f"gets {fit.figures['studies_right']:g} right and leaves "
        f"{fit.figures['studies_uncertain']:g} uncertain. It is in {output}."
    ]
    if checkpoints:
        lines.append("To serve it, give it to `covidnets export` with --calibration.")
    else:
        engine = model.engine if version.manifest.engine_named else None
        now = export(Repository(root), [version.path / "onnx"], engine, output)
        lines.append(f"{now.summary} uses it, and is current. `covidnets rollback` undoes that.")
    return "\n".join(lines)


def _labelled_exams(
    client: Client, model: ModelInfo, cohort: LabelledCohort, labels: CaseLabels
) -> list[_Exam]:
    if not cohort.scans.exists():
        raise UsageError(f"no such file or folder: {cohort.scans}")
    sources = (
        source
        for source in find_sources([cohort.scans])
        if not source.header.patient_id
        or labels.find(source.header.patient_id, source.header.accession_number)
    )
    exams = []
    with ExitStack() as stack:
        folder = stack.enter_context(ResultsFolder(cohort.reports)) if cohort.reports else None
        for exam in client.exams(sources):
            if exam.model and exam.model.id != model.id:
                raise DataError("the server was updated meanwhile: run this again")
            named = [(name, labels.find(name, exam.accession_number)) for name in _names(exam)]
            if match := next(((name, *found) for name, found in named if found), None):
                exams.append(_kept(exam, *match, folder))
                if len(exams) % 20 == 0:
                    log.info("%d labelled exams done", len(exams))
    if not exams:
        raise DataError(f"no exam in {cohort.scans} has an ID that {cohort.labels} lists")
    return _without_lookalikes(exams)


def _names(exam: ExamResult) -> list[str]:
    """Volumes and pictures hold no Patient ID, so their file or folder names the patient."""
    if exam.patient_id:
        return [exam.patient_id]
    path = Path(exam.path)
    return [path.name, Path(path.name.removesuffix(".gz")).stem, path.parent.name]


def _kept(
    exam: ExamResult, name: str, label: CaseLabel, spelt_alike: bool, folder: ResultsFolder | None
) -> _Exam:
    report = ""
    if folder:
        folder.add(exam)
        report = str(folder.reports_of(exam.id)[exam.chosen.id]) if exam.chosen else ""
    person = exam.patient_id or label.patient or label.accession or name
    outcome = Outcome(person, label.truth, exam.label, exam.probabilities)
    listing = {
        "patient_id": exam.patient_id or label.patient,
        "accession_number": exam.accession_number,
        "truth": " or ".join(label.truth),
        "label": exam.label,
        "right": outcome.right,
        "reason": exam.reason,
        "probabilities": exam.probabilities,
        "path": exam.path,
        "report": report,
    }
    records = tuple(each.record for each in exam.chosen.slices) if exam.chosen else ()
    return _Exam(label, spelt_alike, exam.study_date, outcome, records, listing)


def _without_lookalikes(exams: Sequence[_Exam]) -> list[_Exam]:
    """The label 123 is patient 0123's only if no other patient has a claim to it."""
    taken = {each.label for each in exams if each.spelt_alike}
    kept = [each for each in exams if each.spelt_alike or each.label not in taken]
    people = defaultdict(set)
    for each in kept:
        people[each.label].add(each.outcome.person.casefold())
    if any(len(names) > 1 for names in people.values()):
        raise DataError(
            "one label fits several patients: give both patient_id and accession_number, with "
            "any leading zeros"
        )
    return kept


def _one_for_each_patient(exams: Sequence[_Exam]) -> dict[str, _Exam]:
    """Their earliest exam with a result, whatever that is."""
    counted: dict[str, _Exam] = {}
    for each in sorted(exams, key=lambda it: (it.outcome.label == NO_RESULT, it.date)):
        counted.setdefault(each.outcome.person, each)
    return counted
