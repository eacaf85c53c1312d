"""Small DICOM exams, quick to write and to classify."""

import csv
from functools import cache

from tests import samples


@cache
def _small(seed):
    return samples.chest(seed)[::4, ::4]


def write_exam(folder, patient="A", positions=range(0, 40, 10), seed=0, name="", **attributes):
    """A file per position, named `name` and its number. An attribute may be a function of that.

    The patient's ID gives the study and series their UIDs, and `seed` picks the pictures.
    """
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, position in enumerate(positions):
        own = {
            "PatientID": patient,
            "StudyInstanceUID": samples.make_uid("study", patient),
            "InstanceNumber": index + 1,
            "PixelSpacing": [4 * samples.SPACING] * 2,
        } | {key: value(index) if callable(value) else value for key, value in attributes.items()}
        series = own.pop("series", patient or "series")
        dataset = samples.ct_dataset(_small(seed + 2 * (index % 3)), position, series, **own)
        paths.append(folder / f"{name}{index + 1}.dcm")
        paths[-1].write_bytes(samples.dicom_bytes(dataset))
    return paths


def csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
