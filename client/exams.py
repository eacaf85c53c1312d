"""An exam's one result, from the verdicts of its series."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from covidnets.client.identity import place_of, shared_parts
from covidnets.client.results import NO_RESULT, ExamResult, SliceResult, StudyResult
from covidnets.protocol import HEALTHY, UNCERTAIN, ModelInfo

# Thinner slices are noisy, and thicker ones blur small opacities.
_BEST_THICKNESS_MM = 1.0, 5.0
# Shorter series, such as those that track a contrast bolus, cannot put `healthy` in doubt.
_TELLING_LENGTH_MM = 20


def conclude(
    exam_id: str,
    slices: Sequence[SliceResult],
    studies: Sequence[StudyResult],
    model: ModelInfo | None,
) -> ExamResult:
    chosen = max(studies, key=_merit, default=None)
    if chosen is None:
        label, reason = NO_RESULT, _why_no_result(slices)
    elif rivals := {study.label for study in studies if _contradicts(study, chosen)}:
        labels = " and ".join(sorted({chosen.label, *rivals}))
        label, reason = UNCERTAIN, f"its series contradict each other: {labels}"
    else:
        label, reason = chosen.label, "; ".join(chosen.uncertain_because)
    path = _around([study.path for study in studies] or [place_of(each.source) for each in slices])
    return ExamResult(
        exam_id, path, label, reason or None, chosen, tuple(studies), tuple(slices), model
    )


def _merit(study: StudyResult) -> tuple[bool, bool, float, bool, bool, int]:
    """Never by its verdict, which would favour confident mistakes. Only axial series get here."""
    thinnest, thickest = _BEST_THICKNESS_MM
    return (
        study.complete,
        study.complete and not study.unreadable_files,
        0 if study.complete else study.length_mm or 0,
        thinnest <= (study.header.thickness or 0) <= thickest,
        not study.header.image_type.startswith("DERIVED"),
        study.classified_slices,
    )


def _contradicts(study: StudyResult, chosen: StudyResult) -> bool:
    if study.label == chosen.label or UNCERTAIN in (study.label, chosen.label):
        return False
    # Disease in a part of the lungs is enough to speak against their being clear.
    long_enough = (study.length_mm or 0) >= _TELLING_LENGTH_MM
    return study.complete or (chosen.label == HEALTHY and long_enough)


def _why_no_result(slices: Sequence[SliceResult]) -> str:
    failed = [result for result in slices if result.status == "error"]
    ((reason, count),) = Counter(result.reason for result in failed or slices).most_common(1)
    return f"no slice could be classified; {count} of {len(slices)}: {reason}"


def _around(places: Sequence[str]) -> str:
    if len(set(places)) == 1:
        return places[0]
    return str(Path(*shared_parts(places)))
