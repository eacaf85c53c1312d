"""Finding folders that show the same person, by Patient ID or as one scan in two windows."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from tqdm import tqdm

from covidnets.imaging.canvas import Grey
from covidnets.training.data.folders import Folder

_SIDE = 48
_SLICES_PER_FOLDER = 64
_BEST_MATCHES = 3
# On the paper's training folders, one person's score 0.77 or more and two people's 0.65 at most.
_SAME_PERSON = 0.72


def find_people(folders: Sequence[Folder]) -> list[list[Folder]]:
    """Folders without a slice belong to nobody."""
    signatures = [
        _signatures(folder)
        for folder in tqdm(folders, "comparing", unit=" folders", disable=None, leave=False)
    ]
    ids = patient_ids(folders)
    pairs = [
        (first, second)
        for first, ours in enumerate(signatures)
        for second, theirs in enumerate(signatures[: first + 1])
        if first == second or ids[first] & ids[second] or _likeness(ours, theirs) > _SAME_PERSON
    ]
    _, person_of = connected_components(coo_array((np.ones(len(pairs)), tuple(np.array(pairs).T))))
    people = defaultdict(list)
    for folder, person, slices in zip(folders, person_of, signatures, strict=True):
        if len(slices):
            people[person].append(folder)
    return list(people.values())


def patient_ids(folders: Sequence[Folder]) -> list[set[str]]:
    """Each folder's DICOM Patient IDs, but for one that an anonymiser gave to most folders."""
    found = [{source.header.patient_id for source in each.sources()} - {""} for each in folders]
    counts = Counter(each for ids in found for each in ids)
    usual = max(2, sum(map(bool, found)) / 2)
    return [{each for each in ids if counts[each] <= usual} for ids in found]


def _likeness(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> float:
    if not (len(ours) and len(theirs)):
        return 0
    return float(np.sort((ours @ theirs.T).max(1))[-_BEST_MATCHES:].mean())


def _signatures(folder: Folder) -> NDArray[np.float32]:
    found = [_signature(each.slice.grey[each.prepared.crop.region]) for each in folder.readable()]
    return np.array(found[:: len(found) // _SLICES_PER_FOLDER + 1], np.float32)


def _signature(grey: Grey) -> NDArray[np.float32]:
    """The lungs' outline and vessels, as a unit vector that ignores the crop and the window."""
    small = cv2.resize(grey, (160, 120), interpolation=cv2.INTER_AREA)
    level, dark = cv2.threshold(small, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)
    _, regions, statistics, _ = cv2.connectedComponentsWithStats(dark)
    is_lung = statistics[:, cv2.CC_STAT_AREA] > 100
    # Dark regions that reach a corner are the air around the patient.
    is_lung[0] = is_lung[regions[[0, 0, -1, -1], [0, -1, 0, -1]]] = False
    lungs = is_lung[regions]
    if lungs.sum() < 200:
        lungs[:] = True

    ys, xs = np.nonzero(lungs)
    half_width, half_height = 1.8 * xs.std(), 2 * ys.std()
    frame = [
        [2 * half_width / _SIDE, 0, xs.mean() - half_width],
        [0, 2 * half_height / _SIDE, ys.mean() - half_height],
    ]
    depth = np.where(lungs, level - small.astype(np.float32), 0).clip(0)
    framed = cv2.warpAffine(
        cv2.GaussianBlur(depth, (0, 0), 1),
        np.array(frame),
        (_SIDE, _SIDE),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
    )
    detail = np.ravel(framed - cv2.GaussianBlur(framed, (0, 0), 1.5))
    detail -= detail.mean()
    return np.asarray(detail / (np.linalg.norm(detail) + 1e-6), np.float32)
