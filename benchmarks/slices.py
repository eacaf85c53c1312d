"""Slices of the paper's data set with their labels, or phantoms where the data set is missing."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from covidnets.training.data.folders import find_folders
from covidnets.training.data.split_file import read_split
from tests.models import canvases_of, picture


@cache
def labelled_sources(test):
    if not (data := os.environ.get("COVIDNETS_TEST_DATA")):
        return []
    folders = find_folders(Path(data, "sars-cov-2-ct"))
    entries = read_split(Path(data, "sars-cov-2-ct-split.csv"), folders)
    chosen = [entry.folder for entry in entries if entry.test == test]
    return [(source, folder.label) for folder in chosen for source in folder.sources()]


@cache
def labelled_canvases(size, count, test):
    """Evenly spaced through one side of the split. Phantoms have no labels."""
    if not (found := labelled_sources(test)):
        return canvases_of((picture(32 * test + seed) for seed in range(32)), size), []
    sources, labels = zip(
        *(found[i] for i in np.linspace(0, len(found) - 1, count, dtype=int)), strict=True
    )
    return canvases_of((source.read() for source in sources), size), list(labels)
