import math

import pytest

from covidnets.errors import DataError, UsageError
from covidnets.imaging.canvas import CanvasSize
from covidnets.training.data.data_sets import divide, of_task
from covidnets.training.data.examples import load_examples
from covidnets.training.data.labels import classes_of
from covidnets.training.data.slice_table import read_slice_table
from tests.models import CLASSES


def rewritten(table, change):
    copy = table.with_name("copy.csv")
    copy.write_bytes(change(table.read_text()).encode())
    return [(entry, entry.folder.marks) for entry in read_slice_table(copy)]


def test_marks_become_what_each_slice_should_be_called(table):
    test = [entry for entry in read_slice_table(table) if entry.test]
    assert classes_of(entry.folder.label for entry in test) == CLASSES
    examples = load_examples(test, CLASSES, CanvasSize(32, 32), "test")
    right, bags, opacity, _ = examples.targets
    covid, healthy, other, not_covid = [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1]
    assert right.tolist() == [covid, healthy, healthy, healthy, other, other, not_covid, not_covid]
    assert bags.tolist() == [-1] * 5 + [2, 3, 3]
    assert opacity.tolist() == pytest.approx([0.3, 0, 0, 0] + [math.nan] * 4, nan_ok=True)
    assert [each.position for each in examples.slices] == [None] * 6 + [0, 10]


def test_a_binary_task_drops_clear_slices_and_labels_that_say_too_little(table):
    entries = read_slice_table(table)
    assert {it.folder.label for it in of_task(entries, CLASSES[:2])} == {"covid", "healthy"}
    ill = [entry for entry in of_task(entries, ("covid", "other")) if entry.test]
    assert len(load_examples(ill, ("covid", "other"), CanvasSize(32, 32), "test")) == 3
    assert classes_of(["covid", "not-covid"]) == ("covid", "not-covid")


def test_a_source_that_is_left_out_validates_but_keeps_its_test_side(table):
    sides = divide(read_slice_table(table), 0, ["South"])
    south = [[it.folder.source for it in side].count("south") for side in vars(sides).values()]
    assert south == [0, 1, 1]
    with pytest.raises(UsageError, match="north, south"):
        divide(read_slice_table(table), 0, ["east"])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace("yes;30", "TRUE;30,0 %"),
        lambda text: "Marks, final\n\n" + text.replace("\n", "\n,,,\n"),
        lambda text: text.replace("person", "Patient ID").replace("shows_disease", "Shows Disease"),
        lambda text: text.replace("not-covid", "Non COVID-19").replace(",no,", ",0.0,NA"),
        lambda text: text.replace("/", "\\").replace("healthy", "Normal").replace("north", "North"),
    ],
)
def test_a_table_as_people_save_it_reads_the_same(table, saved):
    assert rewritten(table, saved) == rewritten(table, str)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n0/0.png", "\n0/9.png", "line 2: there is no file"),
        ("\n0/1.png", "\n0/0.png", "line 3: '0/0.png' is listed twice"),
        ("yes,30", "maybe,30", "yes, no or empty"),
        ("yes,30", "yes,130", "between 0 and 100"),
        ("yes,30", "yes,much", "must be a number"),
        ("p0,covid", "p0,healthy", "cannot show disease"),
        ("p0,", ",", "needs a person"),
        ("p16,", "p0,", "two splits or folds"),
        ("person,", "name,", "no header"),
    ],
)
def test_a_wrong_table_is_refused_with_the_cause(table, old, new, message):
    with pytest.raises(DataError, match=message):
        rewritten(table, lambda text: text.replace(old, new))
