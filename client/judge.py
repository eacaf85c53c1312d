"""From answered slices to studies and exams. The study rule itself is on the server."""

from collections import Counter
from collections.abc import Mapping, Sequence

from covidnets.client.calls import ask_study
from covidnets.client.exams import conclude
from covidnets.client.grouping import group_exams, group_studies, in_study_order
from covidnets.client.identity import digest, is_dicom, place_of
from covidnets.client.results import Prediction, SliceResult, StudyResult
from covidnets.client.transport import Replica, Transport
from covidnets.protocol import ModelInfo, SliceRecord


class Judge:
    """No two of one judge's studies have the same id."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._repeats = Counter[str]()

    def __call__(
        self,
        results: Sequence[SliceResult],
        model: ModelInfo | None,
        prefer: Replica | None = None,
        per_folder: bool = False,
        lost: Mapping[str, int] | None = None,
    ) -> Prediction:
        """`lost` counts, by folder, unreadable files that are not among the results."""
        groups = dict(group_exams(results, per_folder))
        grouped = {result for slices in groups.values() for result in slices}
        unreadable = Counter(lost) + Counter(
            each.source.folder for each in results if each.status == "error" and each not in grouped
        )
        exams = []
        for exam_id, slices in groups.items():
            verdicts = [self._decide(scan, unreadable, prefer) for scan in group_studies(slices)]
            if not (slices[0].source.origin or is_dicom(slices[0].source)):
                # Each call numbers what is in memory from 0, so its name does not tell it apart.
                exam_id = digest(exam_id, [each.record for each in slices])
            exams.append(conclude(exam_id, slices, verdicts, model))
        studies = [study for exam in exams for study in exam.studies]
        ordered = in_study_order(results, (study.slices for study in studies))
        return Prediction(ordered, studies, model, exams)

    def _decide(
        self, scan: list[SliceResult], unreadable: Counter[str], prefer: Replica | None
    ) -> StudyResult:
        missing = sum(unreadable[folder] for folder in {each.source.folder for each in scan})
        records = [each.record for each in scan] + [SliceRecord("error", model="")] * missing
        verdict = ask_study(self._transport, records, prefer)
        path = Counter(place_of(each.source) for each in scan).most_common(1)[0][0]
        uids = {each.source.header.series_uid for each in scan}
        name = (uids.pop() if len(uids) == 1 else "") or path
        self._repeats[name] += 1
        return StudyResult(
            id=name if self._repeats[name] == 1 else f"{name} ({self._repeats[name]})",
            path=path,
            label=verdict.label,
            probabilities=verdict.probabilities,
            uncertain_because=verdict.uncertain_because,
            calibrated=verdict.calibrated,
            unreadable_files=sum(record.status == "error" for record in records),
            key_slices=tuple(scan[index] for index in verdict.key_slices),
            slices=tuple(scan),
            opacity_percent=verdict.opacity_percent,
            length_mm=verdict.length_mm,
            complete=verdict.complete,
        )
