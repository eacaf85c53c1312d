"""Class names as people write them, and labels that only rule a class out."""

import re
from collections.abc import Iterable, Sequence

from covidnets.errors import DataError
from covidnets.protocol import HEALTHY, UNCERTAIN

_NOT = "not-"
_SPELLINGS = {"covid19": "covid", "others": "other"} | dict.fromkeys(
    ("normal", "control", "controls", "negative", "nofinding", "nofindings"), HEALTHY
)


def class_name(text: str) -> str:
    name = text.strip().lower()
    return _SPELLINGS.get(re.sub(r"[-_ ]", "", name), name)


def label_name(text: str) -> str:
    """In a table, `Not COVID` and `non-covid-19` both rule that class out."""
    name = class_name(text)
    ruled_out = re.fullmatch(r"no[tn][-_ ]+(.+)", name)
    return _NOT + class_name(ruled_out[1]) if ruled_out else name


def classes_allowed(label: str, classes: Sequence[str]) -> tuple[str, ...]:
    """Empty for a label of another task."""
    if label in classes:
        return (label,)
    ruled_out = label.removeprefix(_NOT)
    return tuple(name for name in classes if name != ruled_out and ruled_out in classes)


def classes_of(labels: Iterable[str], wanted: Sequence[str] = ()) -> tuple[str, ...]:
    """In alphabetical order, which is covid, healthy, other for the paper's data."""
    found = set(labels)
    definite = {label for label in found if not label.startswith(_NOT)}
    classes = set(map(class_name, wanted)) or (definite if len(definite) > 1 else found)
    if not classes <= found or len(classes) < 2 or UNCERTAIN in classes:
        raise DataError(
            f"need two or more of the data set's classes ({', '.join(sorted(found))}), "
            f"none of them named {UNCERTAIN}"
        )
    return tuple(sorted(classes))


def right_answers(
    label: str, shows_disease: bool | None, classes: Sequence[str]
) -> tuple[str, ...]:
    """For one of a patient's slices. A clear slice has none in a task without `healthy`."""
    allowed = classes_allowed(label, classes)
    if shows_disease is None:
        return allowed
    if shows_disease:
        return tuple(name for name in allowed if name != HEALTHY)
    return (HEALTHY,) if allowed and HEALTHY in classes else ()
