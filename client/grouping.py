"""Which slices make up an exam and a study. Patients and acquisitions are never merged."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from covidnets.client.identity import (
    absolute,
    digest,
    exam_of,
    is_dicom,
    number_of,
    patient_of,
    place_of,
    shared_parts,
)
from covidnets.client.results import SliceResult
from covidnets.scans.sources import Source

Slices = list[SliceResult]
# A GPU's answer for one slice varies by less than this with the batch that it is in.
_SAME_PROBABILITY = 2e-3
# Slabs that lie further apart were not one pass, even if some between them are lost.
_APART_MM = 150


def group_exams(results: Sequence[SliceResult], per_folder: bool) -> Iterator[tuple[str, Slices]]:
    """Each exam's id and slices. Pictures are in none, unless `per_folder`."""
    members = [
        each for each in results if per_folder or each.source.volume or is_dicom(each.source)
    ]
    for key, slices in _by_identifier(members, exam_of, _exam_likeness).items():
        yield from _separate_patients(key, slices)


def group_studies(exam: Slices) -> Iterator[Slices]:
    """The passes over the chest that have a classified slice, each from the feet to the head."""
    for series in _by_identifier(exam, _series_of, _series_likeness).values():
        for acquisition in _separate_acquisitions(series):
            for scan in _separate_passes(acquisition):
                if any(result.status == "ok" for result in scan):
                    yield sorted(scan, key=lambda each: (_at(each) is None, _at(each) or 0))


def in_study_order(
    results: Sequence[SliceResult], studies: Iterable[Sequence[SliceResult]]
) -> Slices:
    """The results as they were found, but with each study's together and by position."""
    study_of = {result: study for study in studies for result in study}
    ordered: dict[SliceResult, None] = {}
    for result in results:
        if result not in ordered:
            ordered.update(dict.fromkeys(study_of.get(result, [result])))
    return list(ordered)


def _series_of(source: Source) -> str:
    header = source.header
    return digest(header.series_uid or _series_likeness(source), header.phase)


def _exam_likeness(source: Source) -> Hashable:
    """What an exam's slices share when their UIDs are missing, or say nothing."""
    header = source.header
    if not is_dicom(source):
        return place_of(source)
    visit = header.accession_number, header.study_date, header.study_time
    return patient_of(header), visit, absolute(source.folder), header.geometry


def _series_likeness(source: Source) -> Hashable:
    header = source.header
    return header.geometry if header.series_uid else _exam_likeness(source), _recipe(source)


def _recipe(source: Source) -> Hashable:
    header = source.header
    name = header.series_number, header.series_description
    return name, header.phase, header.kernel, header.thickness


def _by_identifier(
    results: Slices, identify: Callable[[Source], str], likeness_of: Callable[[Source], Hashable]
) -> dict[str, Slices]:
    """Some anonymisers give each file new UIDs. Slices left alone so are joined by likeness."""
    groups = _by(results, lambda each: identify(each.source))
    alone = [each for group in groups.values() if _count(group) == 1 for each in group]
    joined = {
        result: digest(likeness)
        for likeness, alike in _by(alone, lambda each: likeness_of(each.source)).items()
        if _count(alike) > 1
        for result in alike
    }
    if not joined:
        return groups
    return _by(results, lambda each: joined.get(each) or identify(each.source))


def _separate_patients(key: str, exam: Slices) -> Iterator[tuple[str, Slices]]:
    """Where folders hold different scans under one UID, the identifiers cannot be believed."""
    places = {place: absolute(place) for place in _by(exam, _place)}
    if len(set(places.values())) == 1 or not _reuses_uids(exam):
        yield key, exam
        return
    depth = len(shared_parts(places.values())) + 1
    for branch, slices in _by(exam, lambda each: Path(places[_place(each)]).parts[:depth]).items():
        yield from _separate_patients(digest(key, branch), slices)


def _reuses_uids(exam: Slices) -> bool:
    def claimed_series(result: SliceResult) -> Hashable:
        return (_series_of if result.source.header.series_uid else _recipe)(result.source)

    for series in _by([each for each in exam if each.status == "ok"], claimed_series).values():
        places = _by(series, _place).values()
        geometries = [{each.source.header.geometry for each in place} for place in places]
        # An oblique series changes the geometry from slice to slice.
        steady = {
            shapes.pop()
            for shapes, place in zip(geometries, places, strict=True)
            if len(shapes) == 1 < len(place)
        }
        # A lone file may be from a series whose slices all have one number.
        several = [place for place in places if len(place) > 1]
        if len(steady) > 1 or _disagree(places, _at) or _disagree(several, _instance):
            return True
    return False


def _disagree(places: Iterable[Slices], level_of: Callable[[SliceResult], Hashable]) -> bool:
    """Whether two places show different things at one level of one acquisition."""
    seen: dict[Hashable, SliceResult] = {}
    for place in places:
        levels = _by(place, lambda each: (each.source.header.acquisition_number, level_of(each)))
        for level, (result, *repeats) in levels.items():
            if not repeats and not _look_alike(seen.setdefault(level, result), result):
                return True
    return False


def _separate_acquisitions(series: Slices) -> list[Slices]:
    """A step-and-shoot scan numbers each of its slabs, so those that follow on stay together."""
    placed = [each for each in series if _at(each) is not None] or series
    slabs = _by(placed, _slab)
    if len(slabs) in (1, _count(placed)):
        return [series]
    scans: list[Slices] = []
    ends: list[tuple[float, float]] = []
    for slab in sorted(slabs.values(), key=_extent):
        low, high = _extent(slab)
        for index, (last_low, last_high) in enumerate(ends):
            if -_APART_MM < last_high - low < min(high - low, last_high - last_low) / 2:
                scans[index] += slab
                ends[index] = low, high
                break
        else:
            scans.append(slab)
            ends.append((low, high))
    if placed is not series:
        max(scans, key=len).extend(each for each in series if _at(each) is None)
    return scans


def _separate_passes(scan: Slices) -> list[Slices]:
    """A position that comes again starts another pass, unless it only brings copies."""
    # Anonymisers may give every slice one position, and nothing then tells passes apart.
    if len(set(map(_at, scan)) - {None}) <= 1:
        return [scan]
    sizes = Counter(map(_place, scan))

    def precedence(result: SliceResult) -> tuple[int, str, str, int, bool]:
        header, place = result.source.header, _place(result)
        when = header.acquisition_time, header.instance_number or 0
        return -sizes[place], place, *when, result.status == "error"

    passes: defaultdict[int, Slices] = defaultdict(list)
    levels: defaultdict[float | None, Slices] = defaultdict(list)
    for result in sorted(scan, key=precedence):
        level = levels[_at(result)]
        passes[0 if _at(result) is None else len(level)].append(result)
        level.append(result)
    first, *others = passes.values()

    def is_own_scan(other: Slices) -> bool:
        if len(other) == len(first) and not set(map(_place, other)) & set(map(_place, first)):
            return True
        return not all(_look_alike(each, levels[_at(each)][0]) for each in other)

    return [first, *filter(is_own_scan, others)]


def _look_alike(one: SliceResult, other: SliceResult) -> bool:
    ours, theirs = one.probabilities or {}, other.probabilities or {}
    return (one.record.crop, one.record.lung) == (other.record.crop, other.record.lung) and all(
        abs(share - theirs.get(name, 0)) < _SAME_PROBABILITY for name, share in ours.items()
    )


def _by[Key: Hashable](results: Slices, key: Callable[[SliceResult], Key]) -> dict[Key, Slices]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def _count(results: Slices) -> int:
    return len({number_of(each.source.header) for each in results})


def _extent(results: Slices) -> tuple[float, float]:
    positions = [position for position in map(_at, results) if position is not None] or [0]
    return min(positions), max(positions)


def _at(result: SliceResult) -> float | None:
    return result.record.position


def _instance(result: SliceResult) -> int | None:
    return result.source.header.instance_number


def _slab(result: SliceResult) -> Hashable:
    header = result.source.header
    return header.acquisition_number, header.series_number, header.kernel, header.geometry


def _place(result: SliceResult) -> str:
    return place_of(result.source)
