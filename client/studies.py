"""Which slices make up a study, and in what order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from covidnets.client.results import SliceResult


class Group(NamedTuple):
    id: str
    slices: list[SliceResult]
    # A damaged file does not say whose it is, so it counts against every study beside it.
    unreadable: list[SliceResult]


def group_studies(results: Sequence[SliceResult], per_folder: bool) -> list[Group]:
    by_id, failed = defaultdict(list), defaultdict(list)
    for result in results:
        record, source = result.record, result.source
        # Anonymisers sometimes drop the series UID, but a slice with a position is no picture.
        in_folder = per_folder or record.position is not None
        if key := record.series or source.volume or (source.folder if in_folder else None):
            by_id[key, record.study].append(result)
        if result.status == "error":
            failed[_place(result)].append(result)

    groups, seen = [], Counter[str]()
    for (key, _), members in by_id.items():
        for scan in _separate_scans(members):
            seen[key] += 1
            unique = key if seen[key] == 1 else f"{key} ({seen[key]})"
            unreadable = [each for place in set(map(_place, scan)) for each in failed[place]]
            groups.append(Group(unique, sorted(scan, key=_position), unreadable))
    return groups


def in_study_order(results: Sequence[SliceResult], groups: Sequence[Group]) -> list[SliceResult]:
    """The results as they were found, but with each study's together and by position."""
    members = {result: group.slices for group in groups for result in group.slices}
    ordered: dict[SliceResult, None] = {}
    for result in results:
        if result not in ordered:
            ordered.update(dict.fromkeys(members.get(result, [result])))
    return list(ordered)


def _separate_scans(series: list[SliceResult]) -> list[list[SliceResult]]:
    """One series may span folders, but folders that repeat a position hold different scans."""
    places = defaultdict(list)
    for result in series:
        places[_place(result)].append(result)
    taken = [{each.record.position for each in members} - {None} for members in places.values()]
    repeats = sum(map(len, taken)) > len(set().union(*taken))
    return list(places.values()) if repeats else [series]


def _place(result: SliceResult) -> str:
    return result.source.volume or result.source.folder


def _position(result: SliceResult) -> tuple[bool, float]:
    return result.record.position is None, result.record.position or 0
