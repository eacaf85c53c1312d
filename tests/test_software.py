"""The digest of the code, in an edited copy of it."""

import shutil

import pytest

from covidnets import software


@pytest.fixture
def changed_by(tmp_path, monkeypatch):
    top = software._TOP
    for folder in ("covidnets", "export", "kernels", "model_repository"):
        ignored = shutil.ignore_patterns("weights", "versions", "__pycache__", "*.so")
        shutil.copytree(top / folder, tmp_path / folder, symlinks=True, ignore=ignored)
    copies = [tmp_path / "covidnets", tmp_path]
    monkeypatch.setattr(software, "_CODE", dict(zip(copies, software._CODE.values(), strict=True)))
    digest = software.software_digest.__wrapped__
    assert digest() == software.software_digest(), "where the code lies does not matter"

    def changed_by(name, before, after):
        original, digests = (tmp_path / name).read_text(), set()
        for addition in (before, after):
            (tmp_path / name).write_text(original + addition)
            digests.add(digest())
        return len(digests) > 1

    return changed_by


@pytest.mark.parametrize(
    "name",
    [
        "kernels/quantise.h",
        "kernels/network.cpp",
        "kernels/kernels.cmake",
        "export/packing.py",
        "export/rewrites.py",
        "model_repository/preprocess/config.pbtxt",
        "covidnets/engines/fused_gpu/kernels.py",
        "covidnets/imaging/canvas.py",
        "covidnets/scans/dicom.py",
        "covidnets/server/steps/combine.py",
        "covidnets/verdict/rule.py",
        "covidnets/probability.py",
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
        ("covidnets/commands/main.py", "x = 1", "x = 2", False),
    ],
)
def test_comments_are_told_from_code(changed_by, name, before, after, counts):
    assert changed_by(name, before, after) == counts
