import os
import zipfile
from pathlib import Path

import pytest
from pydicom.fileset import FileSet

from covidnets.errors import BadInputError, RefusedError, SkippedError
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from covidnets.scans.sources import find_sources, sources_in
from tests import samples as scans

HU = scans.small_chest()
PNG = scans.picture_bytes(lung_window(HU))


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def outcome(source):
    try:
        return source.read()
    except RefusedError as refusal:
        return type(refusal)


def found(root, *paths):
    sources = find_sources(paths or [root])
    return [(os.path.relpath(source.path, root), outcome(source)) for source in sources]


def test_natural_order_without_clutter(tmp_path):
    names = ["a/2.png", "a/10.png", "a/b/1.png", "B.png", "c9", "c10"]
    clutter = [".DS_Store", "a/._2.png", "__MACOSX/a/2.png", ".git/x.png", "Thumbs.db"]
    files = dict.fromkeys([*clutter, *reversed(names)], PNG)
    write(tmp_path, files)
    assert found(tmp_path) == [(name, PNG) for name in names]
    members = list(sources_in("x.zip", scans.zip_bytes(files)))
    assert [source.path for source in members] == [f"x.zip/{name}" for name in names]
    assert [source.folder for source in members[2:4]] == ["x.zip/a/b", "x.zip"]


@pytest.mark.parametrize("keeps_times", [False, True])
@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("kind", ["dicom", "frames", "nifti", "zip", "bmp"])
def test_a_file_that_has_changed_is_refused(tmp_path, monkeypatch, kind, was_read, keeps_times):
    def content(seed):
        slices = [scans.small_chest(seed)] * 2
        bmp = scans.picture_bytes(lung_window(slices[0]), "BMP")
        return {
            "dicom": scans.dicom_bytes(scans.ct_dataset(slices[0])),
            "frames": scans.dicom_bytes(scans.enhanced_dataset(slices, PatientID=str(seed))),
            "nifti": scans.nifti_image(slices).to_bytes(),
            "zip": scans.zip_bytes({"a": bmp}, zipfile.ZIP_STORED),
            "bmp": bmp,
        }[kind]

    if keeps_times and not was_read:  # as on a file system that counts whole seconds
        monkeypatch.setattr("covidnets.scans.streams._stamp", lambda _: "")
    write(tmp_path, {"x": content(0)})
    before = (tmp_path / "x").stat()
    source, *_ = find_sources([tmp_path])
    if was_read:
        source.read()
    write(tmp_path, {"x": content(2)})
    if keeps_times:
        os.utime(tmp_path / "x", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(BadInputError, match="changed since it was listed"):
        source.read()


def test_a_plain_file(tmp_path):
    write(tmp_path, {".named.png": PNG})
    (source,) = find_sources([tmp_path / ".named.png"])
    assert (source.folder, source.volume, source.frame) == (str(tmp_path), None, None)


def test_a_source_outlives_a_change_of_directory(tmp_path, monkeypatch):
    write(tmp_path, {"a/x.png": PNG})
    monkeypatch.chdir(tmp_path)
    (source,) = find_sources([Path("a")])
    monkeypatch.chdir("a")
    assert (source.path, source.origin, source.read()) == ("a/x.png", Path("a/x.png"), PNG)


def test_each_file_appears_once(tmp_path):
    write(tmp_path, {"a/x.png": PNG})
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "b.png").symlink_to(tmp_path / "a/x.png")
    assert found(tmp_path, tmp_path / "a/x.png", tmp_path, tmp_path / "a") == [("a/x.png", PNG)]


def test_a_link_met_before_its_target_stands_for_it(tmp_path):
    write(tmp_path, {"b/x.png": PNG, "c.png": PNG})
    (tmp_path / "a.png").symlink_to(tmp_path / "b/x.png")
    (tmp_path / "d").symlink_to(tmp_path / "b")
    assert found(tmp_path) == [("a.png", PNG), ("c.png", PNG)]


def test_what_cannot_be_read_fails_alone(tmp_path):
    write(tmp_path, {"z.png": PNG})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "self").symlink_to(tmp_path / "self")
    assert found(tmp_path, tmp_path / "missing", tmp_path) == [
        ("missing", BadInputError),
        ("pipe", SkippedError),
        ("self", BadInputError),
        ("z.png", PNG),
    ]


@pytest.mark.parametrize("method", ["open", "iterdir"])
def test_denied_permission_is_named(tmp_path, monkeypatch, method):
    def deny(*_):
        raise PermissionError(13, "Permission denied")

    write(tmp_path, {"x.png": PNG})
    with monkeypatch.context() as patch:
        patch.setattr(Path, method, deny)  # File modes do not stop root.
        (source,) = find_sources([tmp_path])
    with pytest.raises(BadInputError, match="permission denied"):
        source.read()


def test_walking_is_lazy_and_a_vanished_file_is_an_error(tmp_path):
    write(tmp_path, {"a.png": PNG, "b/1.png": PNG})
    sources = find_sources([tmp_path])
    first = next(sources)
    write(tmp_path, {"b/2.png": PNG})
    (tmp_path / "a.png").unlink()
    assert outcome(first) is BadInputError
    assert len(list(sources)) == 2


@pytest.mark.parametrize("data", [b"", b"garbage", bytes(100)])
@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        *((name, BadInputError) for name in ("a.PNG", "a.dcm", "a.nii.gz", "a.zip", "IM0001")),
        ("1.2.840.113619.2.55", BadInputError),
        *((name, SkippedError) for name in ("notes.txt", "1.lnk", "README")),
    ],
)
def test_garbage_is_an_error_only_when_named_like_a_scan(name, data, refusal):
    assert [outcome(source) for source in sources_in(name, data)] == [refusal]


@pytest.mark.parametrize("data", [b"", bytes(100), bytes(10_000)], ids=len)
@pytest.mark.parametrize("name", ["Z13", "AB", "EEFFAB", "slice 3", "3.ct", "a.dcm.part", "a.img"])
def test_a_file_without_content_may_be_a_lost_slice(name, data):
    assert [outcome(source) for source in sources_in(name, data)] == [BadInputError]


def test_hidden_scans_are_read_and_other_hidden_files_are_not_mentioned(tmp_path):
    scans_there = dict.fromkeys([".625 mm chest/1.png", ".hidden/1.png", ".png"], PNG)
    write(tmp_path, scans_there | {".gitignore": b"*", ".keep": b"", ".Trash-1000/1.png": PNG})
    assert found(tmp_path) == list(scans_there.items())


def test_office_documents_and_empty_archives_are_skipped():
    for name, members in [("report.docx", {"word/media/image1.png": PNG}), ("a.zip", {})]:
        assert [outcome(s) for s in sources_in(name, scans.zip_bytes(members))] == [SkippedError]


@pytest.mark.parametrize("given", ["", "DICOMDIR"])
def test_a_dicomdir_export(tmp_path, given):
    export = FileSet()
    for position in (0, 2, 4):
        export.add(scans.ct_dataset(HU, position))
    export.write(tmp_path)
    index, *images = find_sources([tmp_path / given])
    with pytest.raises(SkippedError, match="DICOMDIR"):
        index.read()
    assert [read_slice(source.read()).position for source in images] == [0, 2, 4]


def test_a_damaged_member_fails_alone():
    data = bytearray(scans.zip_bytes({"a.png": PNG, "b.png": PNG}, zipfile.ZIP_STORED))
    data[1000] ^= 1
    assert [outcome(source) for source in sources_in("x.zip", bytes(data))] == [BadInputError, PNG]


def test_an_encrypted_archive_is_named():
    data = bytearray(scans.zip_bytes({"a.png": PNG}))
    data[data.rindex(b"PK\x01\x02") + 8] |= 1
    with pytest.raises(BadInputError, match="encrypted"):
        next(sources_in("x.zip", bytes(data))).read()


def test_member_names_never_reach_the_disk(tmp_path):
    write(tmp_path, {"in/x.zip": scans.zip_bytes({"../up.png": PNG, "dos\\a.png": PNG})})
    assert [(s.path.split("x.zip/")[1], s.read()) for s in find_sources([tmp_path])] == [
        ("../up.png", PNG),
        ("dos/a.png", PNG),
    ]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["in", "x.zip"]
