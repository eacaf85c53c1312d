"""The digest of the code, in an edited copy that is laid out as a wheel is."""

import shutil

import pytest

from covidnets import software


@pytest.fixture
def changed_by(tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("weights", "versions", "current", "__pycache__", "*.so")
    copy = tmp_path / "covidnets"
    shutil.copytree(software._PACKAGE, copy, ignore=ignored)
    for folder in ("export", "kernels", "model_repository"):
        shutil.copytree(software._TOP / folder, copy / folder, ignore=ignored, dirs_exist_ok=True)
    in_checkout = software.software_digest()
    monkeypatch.setattr(software, "_PACKAGE", copy)
    monkeypatch.setattr(software, "_TOP", copy)
    digest = software.software_digest.__wrapped__
    assert digest() == in_checkout, "where the code lies does not matter"

    def changed_by(name, before, after):
        original, digests = (copy / name).read_text(), set()
        for addition in (before, after):
            (copy / name).write_text(original + addition)
            digests.add(digest())
        return len(digests) > 1

    return changed_by


@pytest.mark.parametrize(
    "name",
    [
        "kernels/quantise.h",
        "kernels/runner.cpp",
        "kernels/kernels.cmake",
        "export/packing.py",
        "export/rewrites.py",
        "model_repository/preprocess/config.pbtxt",
        "engines/fused_gpu/kernels.py",
        "imaging/canvas.py",
        "scans/dicom.py",
        "server/steps/combine.py",
        "verdict/rule.py",
        "probability.py",
    ],
)
def test_code_behind_an_answer_counts_but_its_comments_do_not(changed_by, name):
    comment = "/* a\nb */\n// it's\n" if name.endswith((".h", ".cpp")) else "\n# it's\n"
    assert not changed_by(name, "", comment)
    assert changed_by(name, "x = 1\n", "x = 2\n")


@pytest.mark.parametrize(
    ("name", "before", "after", "counts"),
    [
        (
            "export/packing.py",
            "def f():\n    x",
            'def f():  # a\n    """A # "b".\n\n    """\n    x  # c',
            False,
        ),
        ("export/packing.py", 'x = "# 1"', 'x = "# 2"', True),
        ("export/packing.py", "x = '\\'# 1'", "x = '\\'# 2'", True),
        ("export/packing.py", 'x = f(\n    """1"""\n)', 'x = f(\n    """2"""\n)', True),
        ("export/packing.py", "x = 4 // 1", "x = 4 // 2", True),
        ("export/packing.py", "if x:\n    y\nz", "if x:\n    y\n    z", True),
        ("kernels/quantise.h", "#define A 1", "#define A 2", True),
        ("commands/main.py", "x = 1", "x = 2", False),
    ],
)
def test_comments_are_told_from_code(changed_by, name, before, after, counts):
    assert changed_by(name, before, after) == counts
