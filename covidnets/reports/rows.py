"""Results as plain rows, which is how they are stored and what every format is made from."""

from collections.abc import Mapping
from typing import Any

from covidnets.client.results import ExamResult, Prediction, SliceResult, StudyResult

Row = dict[str, Any]


def rows_of(
    prediction: Prediction, ids: Mapping[StudyResult, str], reports: Mapping[StudyResult, str]
) -> dict[str, list[Row]]:
    study_of = prediction.study_of()

    def slice_row(result: SliceResult) -> Row:
        study = study_of.get(result)
        return {
            "path": result.path,
            "status": result.status,
            "label": result.label,
            "probabilities": result.probabilities,
            "reason": result.reason,
            "study": study and ids[study],
            "study_label": study and study.label,
            "position": result.record.position,
            "model": result.record.model,
            "opacity_percent": result.opacity_percent,
        }

    def study_row(study: StudyResult, exam: ExamResult) -> Row:
        return {
            "id": ids[study],
            "path": study.path,
            "label": study.label,
            "probabilities": study.probabilities,
            "uncertain_because": study.uncertain_because,
            "calibrated": study.calibrated,
            "unreadable_files": study.unreadable_files,
            "model": study.key_slices[0].record.model,
            "opacity_percent": study.opacity_percent,
            "classified_slices": study.classified_slices,
            "length_mm": study.length_mm,
            "complete": study.complete,
            "exam": exam.id,
            "report": reports.get(study),
            "key_slices": [result.path for result in study.key_slices],
            "slices": [result.path for result in study.slices],
        }

    def exam_row(exam: ExamResult) -> Row:
        chosen = exam.chosen
        return {
            "id": exam.id,
            "patient_id": exam.patient_id or None,
            "accession_number": exam.accession_number or None,
            "study_uid": exam.study_uid or None,
            "study_date": exam.study_date or None,
            "path": exam.path,
            "label": exam.label,
            "reason": exam.reason,
            "probabilities": exam.probabilities,
            "opacity_percent": exam.opacity_percent,
            "series": chosen and ids[chosen],
            "series_description": chosen and (chosen.header.series_description or None),
            "slices": chosen and len(chosen.slices),
            "classified_slices": chosen and chosen.classified_slices,
            "length_mm": exam.length_mm,
            "report": chosen and reports.get(chosen),
            "model": exam.model and exam.model.id,
        }

    return {
        "slices": list(map(slice_row, prediction.slices)),
        "studies": [study_row(study, exam) for exam in prediction.exams for study in exam.studies],
        "exams": list(map(exam_row, prediction.exams)),
    }
