"""Which slices make up a study, and in what order."""

from collections import defaultdict
from collections.abc import Sequence

from covidnets.client.results import SliceResult


def group_studies(results: Sequence[SliceResult], per_folder: bool) -> dict[str, list[SliceResult]]:
    studies = defaultdict(list)
    for result in results:
        record, source = result.record, result.source
        # Anonymisers sometimes drop the series UID, but a slice with a position is no picture.
        in_folder = per_folder or record.position is not None
        if key := record.series or source.volume or (source.folder if in_folder else None):
            studies[key].append(result)
    return {key: _by_position(members) for key, members in studies.items()}


def in_study_order(
    results: Sequence[SliceResult], studies: dict[str, list[SliceResult]]
) -> list[SliceResult]:
    """The results as they were found, but with each study's together and by position."""
    members = {result: group for group in studies.values() for result in group}
    ordered: dict[SliceResult, None] = {}
    for result in results:
        if result not in ordered:
            ordered.update(dict.fromkeys(members.get(result, [result])))
    return list(ordered)


def _by_position(results: list[SliceResult]) -> list[SliceResult]:
    return sorted(results, key=lambda each: (each.record.position is None, each.record.position))
