"""Which slices make up a study, and in what order."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from covidnets.client.results import SliceResult


class Group(NamedTuple):
    id: str
    slices: list[SliceResult]


def group_studies(results: Sequence[SliceResult], per_folder: bool) -> list[Group]:
    by_id = defaultdict(list)
    for result in results:
        record, source = result.record, result.source
        # Anonymisers sometimes drop the series UID, but a slice with a position is no picture.
        in_folder = per_folder or record.position is not None
        if key := record.series or source.volume or (source.folder if in_folder else None):
            by_id[key].append(result)
    return [
        Group(key, sorted(scan, key=_position))
        for key, members in by_id.items()
        for scan in _separate_scans(members)
    ]


def in_study_order(results: Sequence[SliceResult], groups: Sequence[Group]) -> list[SliceResult]:
    """The results as they were found, but with each study's together and by position."""
    members = {result: group.slices for group in groups for result in group.slices}
    ordered: dict[SliceResult, None] = {}
    for result in results:
        if result not in ordered:
            ordered.update(dict.fromkeys(members.get(result, [result])))
    return list(ordered)


def _separate_scans(series: list[SliceResult]) -> list[list[SliceResult]]:
    """One series may span folders, but folders that cover the same stretch hold different scans.

    Some anonymisers give every patient's series the same UID.
    """
    places = defaultdict(list)
    for result in series:
        places[result.source.volume or result.source.folder].append(result)
    spans = sorted(
        (min(positions), max(positions))
        for members in places.values()
        if (
            positions := [
                each.record.position for each in members if each.record.position is not None
            ]
        )
    )
    overlap = any(later[0] <= earlier[1] for earlier, later in pairwise(spans))
    return list(places.values()) if overlap else [series]


def _position(result: SliceResult) -> tuple[bool, float]:
    return result.record.position is None, result.record.position or 0
