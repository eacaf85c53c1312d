"""Dividing people, not slices or folders, between training, validation folds and test."""

import logging
import random
from collections import defaultdict
from collections.abc import Sequence

from covidnets.errors import DataError
from covidnets.training.data.folders import Folder
from covidnets.training.data.same_person import find_people
from covidnets.training.data.split_file import Entry

log = logging.getLogger(__name__)

FOLDS = 5
# The paper's share.
TEST_SHARE = 0.4


def make_split(
    folders: Sequence[Folder], test_share: float = TEST_SHARE, seed: int = 0
) -> list[Entry]:
    """Each class is divided on its own, so that all sides and folds have its share of people."""
    by_class = defaultdict(list)
    for person in find_people(folders):
        if len(person) > 1:
            log.info("one person, kept on one side: %s", ", ".join(each.name for each in person))
        by_class[person[0].label].append(person)

    if not by_class:
        raise DataError("none of the data set's folders holds a readable slice")
    rng = random.Random(seed)
    entries = []
    for label, people in sorted(by_class.items()):
        rng.shuffle(people)
        tested = max(round(len(people) * test_share), test_share > 0)
        if len(people) - tested < 2:
            raise DataError(
                f"the class {label} has {len(people)} people, too few for training, validation "
                "and test to have one each. If strangers were taken for one person, write the "
                "split file yourself."
            )
        for index, person in enumerate(people):
            fold = None if index < tested else (index - tested) % FOLDS
            entries += [Entry(folder, person[0].name, fold is None, fold) for folder in person]
    return sorted(entries, key=lambda entry: entry.folder.name)
