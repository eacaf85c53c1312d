"""The data sets that a command is given: folders with their split files, and slice tables."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from covidnets.errors import DataError, UsageError
from covidnets.training.data.folders import find_folders
from covidnets.training.data.labels import classes_allowed
from covidnets.training.data.same_person import patient_ids
from covidnets.training.data.slice_table import read_slice_table
from covidnets.training.data.split_file import Entry, read_split
from covidnets.training.data.tables import key

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sides:
    training: list[Entry]
    validation: list[Entry]
    test: list[Entry]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and not path.is_dir()


def read_data_sets(paths: Sequence[Path], splits: Sequence[Path]) -> list[Entry]:
    """`splits` go with the folders among `paths`, in order. Without any, all is for testing."""
    roots = [path for path in paths if not is_table(path)]
    if splits and len(splits) != len(roots):
        raise UsageError("give one --split for each folder of data; a slice table holds its own")
    entries = [entry for path in filter(is_table, paths) for entry in read_slice_table(path)]
    for index, folders in enumerate(map(find_folders, roots)):
        if splits:
            entries += read_split(splits[index], folders)
        else:
            entries += [Entry(folder, folder.name, True) for folder in folders]
    return entries


def of_task(entries: Sequence[Entry], classes: Sequence[str]) -> list[Entry]:
    """Ruling a class out says too little where the data holds classes that the task lacks."""
    labels = {entry.folder.label for entry in entries}
    usable = {label for label in labels if classes_allowed(label, classes)}
    if usable != labels:
        usable &= set(classes)
        log.info("leaving out the other labels: %s", ", ".join(sorted(labels - usable)))
    return [entry for entry in entries if entry.folder.label in usable]


def divide(entries: Sequence[Entry], fold: int, left_out: Sequence[str] = ()) -> Sides:
    """Validation gets one fold, and all that is not for testing of the `left_out` sources."""
    sources, unseen = {key(entry.folder.source) for entry in entries}, set(map(key, left_out))
    if unseen - sources:
        raise UsageError(f"the sources that can be left out are {', '.join(sorted(sources))}")
    sides = Sides([], [], [])
    side_of: dict[tuple[str, str], list[Entry]] = {}
    for entry, ids in zip(entries, patient_ids([each.folder for each in entries]), strict=True):
        held_out = entry.fold == fold or key(entry.folder.source) in unseen
        side = sides.test if entry.test else sides.validation if held_out else sides.training
        side.append(entry)
        if any(side_of.setdefault((entry.folder.source, each), side) is not side for each in ids):
            raise DataError(
                f"{entry.folder.name} has the Patient ID of a folder on another side of the split: "
                "`covidnets split` keeps the folders of one person together"
            )
    if not sides.validation:
        raise DataError(f"the split has no training folders in fold {fold} to validate on")
    return sides
