"""`covidnets listen` between DCMTK's senders, the real Triton and a real Orthanc."""

import json
import re
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pydicom
import pytest
from pynetdicom import AE, evt

from covidnets import Client
from covidnets.reports.report import pictures_in
from tests import models, samples
from tests.listener.nodes import Listener, Orthanc, exam_of
from tests.reports.validator import figures, texts
from tests.servers import Server, free_ports, run, wait_until

STORESCU_FLAGS = ("-xi", "-xe", "-xb", "-xd", "-xr", "-xs", "-xt", "-xv")


@pytest.fixture(scope="module")
def port():
    return free_ports(1)[0]


@pytest.fixture(scope="module")
def pacs(tmp_path_factory, port):
    modalities = {"covidnets": ["COVIDNETS", "127.0.0.1", port]}
    with Orthanc(tmp_path_factory.mktemp("pacs"), DicomModalities=modalities) as running:
        yield running


@pytest.fixture(scope="module")
def listener(tmp_path_factory, server, pacs, port):
    folder = tmp_path_factory.mktemp("listener")
    with Listener(folder, server.url, f"--send-to={pacs.address}", port=port) as running:
        yield running
    assert not re.search("(?i)secret|phantom|Traceback|Warning", running.log), running.log


def predicted(server, files):
    with Client(server.url) as client:
        (exam,) = client.predict(files).exams
    return pytest.approx(exam.probabilities, abs=1e-4)


def probabilities(report):
    return {name: figures(report)[f"P-{name}"] for name in models.CLASSES}


def test_an_exam_gets_the_result_of_predict_and_its_scans_are_deleted(
    listener, pacs, server, tmp_path
):
    assert listener.call("echoscu")[0] == 0
    listener.send(files := exam_of(tmp_path, "SECRET-1"))
    row = listener.settle()["SECRET-1"]
    (report,) = pacs.reports("SECRET-1")
    assert probabilities(report) == predicted(server, files)
    assert report.StudyInstanceUID == row["study_uid"] == samples.make_uid("SECRET-1")
    assert row["label"] in texts(report, "CodeMeaning")
    assert len(pacs.objects("SECRET-1", "OT")) == 4
    page = listener.output / row["report"]
    assert len(pictures_in(page.read_text())) == 6
    kept = pydicom.dcmread(page.with_suffix("") / "report.dcm")
    assert kept.SOPInstanceUID == report.SOPInstanceUID
    assert {pydicom.dcmread(file).Modality for file in listener.output.rglob("*.dcm")} == {
        "SR",
        "OT",
    }


def test_a_study_that_the_pacs_forwards_again_with_our_results_changes_nothing(
    listener, pacs, tmp_path
):
    for file in exam_of(tmp_path, "SECRET-2"):
        pacs.call("/instances", file.read_bytes())
    seen = []
    for instances in (6, 11):
        sent = pacs.call("/modalities/covidnets/store", pacs.find("Study", "SECRET-2"))
        assert json.loads(sent)["InstancesCount"] == instances
        row = listener.settle()["SECRET-2"]
        seen.append((row, pacs.find("Instance", "SECRET-2"), listener.log.count("delivered")))
    assert seen[0] == seen[1]
    pacs.call("/modalities/covidnets/store", pacs.find("Series", "SECRET-2", Modality="OT"))
    assert not listener.spooled()


def test_late_images_join_the_deleted_ones_in_a_corrected_result(listener, pacs, server, tmp_path):
    files = exam_of(tmp_path, "SECRET-3", 8)
    listener.send(files[:6])
    listener.settle()
    listener.send(files[6:])
    row = listener.settle()["SECRET-3"]
    first, corrected = pacs.reports("SECRET-3", 2)
    assert (figures(first)["SLICES"], figures(corrected)["SLICES"]) == (6, 8)
    assert probabilities(corrected) == predicted(server, files)
    replaced = texts(corrected.PredecessorDocumentsSequence[0], "ReferencedSOPInstanceUID")
    assert replaced == [first.SOPInstanceUID]
    captures = pacs.objects("SECRET-3", "OT")
    assert [each.PatientOrientation for each in captures] == [["L", "P"]] * 8
    assert len(pictures_in((listener.output / row["report"]).read_text())) == 8

    # Neither a handful again, nor a damaged copy, nor a short new series takes the verdict's place.
    damaged = pydicom.dcmread(files[3])
    damaged.PixelData = damaged.PixelData[:1000]
    damaged.save_as(files[3])
    for handful in (files[2:4], exam_of(tmp_path, "SECRET-3", 1, series=2)):
        listener.send(handful)
        assert listener.settle()["SECRET-3"]["covid"] == row["covid"]
        assert len(pacs.reports("SECRET-3")) == 2


def test_a_sender_that_pauses_gets_one_result(listener, pacs, tmp_path):
    files = exam_of(tmp_path, "SECRET-4", 3)
    sender = AE()
    sender.add_requested_context(pydicom.uid.CTImageStorage, pydicom.uid.ExplicitVRLittleEndian)
    association = sender.associate("127.0.0.1", listener.port, ae_title="COVIDNETS")
    try:
        assert association.send_c_store(files[0]).Status == 0
        # This exam came later, so by its end the first has been quiet for long enough.
        listener.send(exam_of(tmp_path, "SECRET-5", 1))
        pacs.reports("SECRET-5")
        assert [association.send_c_store(file).Status for file in files[1:]] == [0, 0]
    finally:
        association.release()
    listener.settle()
    assert [figures(report)["SLICES"] for report in pacs.reports("SECRET-4")] == [3]


def test_five_senders_at_once_lose_nothing(listener, pacs, tmp_path):
    exams = {f"SECRET-1{number}": 4 + number for number in range(5)}
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(listener.send, [exam_of(tmp_path, *each) for each in exams.items()]))
    assert exams.keys() <= listener.settle().keys()
    for patient, count in exams.items():
        assert [figures(report)["SLICES"] for report in pacs.reports(patient)] == [count]


def test_every_ordinary_transfer_syntax_gives_the_same_result(listener, pacs, server, tmp_path):
    syntaxes = list(samples.LOSSLESS_SYNTAXES.values())
    for index, (syntax, flag) in enumerate(zip(syntaxes, STORESCU_FLAGS, strict=True)):
        patient = f"SECRET-2{index}"
        files = exam_of(tmp_path, patient, 1, syntax=syntax)
        listener.send(files, flag)
    listener.settle()
    expected = predicted(server, files)
    for index in range(len(syntaxes)):
        assert probabilities(*pacs.reports(f"SECRET-2{index}")) == expected


def test_a_multi_frame_file_keeps_its_frames_when_a_late_series_comes(listener, pacs, tmp_path):
    own = {"PatientID": "SECRET-6", "StudyInstanceUID": samples.make_uid("SECRET-6")}
    enhanced = samples.enhanced_dataset(samples.chests(5), step=12, **own)
    (tmp_path / "frames").write_bytes(samples.dicom_bytes(enhanced))
    for files in ([tmp_path / "frames"], exam_of(tmp_path, "SECRET-6", 1)):
        listener.send(files, "--required")
        row = listener.settle()["SECRET-6"]
        assert [figures(report)["SLICES"] for report in pacs.reports("SECRET-6")] == [5]
        assert len(pictures_in((listener.output / row["report"]).read_text())) == 5


def test_odd_uids_neither_name_files_nor_lose_images(listener, pacs, tmp_path):
    odd = {"SOPInstanceUID": "../../../image", "SeriesInstanceUID": "../series"}
    odd["StudyInstanceUID"] = "../../SECRET"
    with warnings.catch_warnings(action="ignore"):
        listener.send(exam_of(tmp_path, "SECRET-7", 3, PatientName="../..", **odd))
    listener.settle()
    assert figures(*pacs.reports("SECRET-7"))["SLICES"] == 3
    assert {each.name for each in listener.folder.iterdir()} == {"log", "output"}
    assert not [each for each in listener.output.rglob("*") if re.search("SECRET|image", each.name)]


def test_an_exam_without_a_usable_slice_gets_a_row_and_no_report(listener, pacs, tmp_path):
    listener.send(exam_of(tmp_path, "SECRET-8", 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    row = listener.settle()["SECRET-8"]
    assert row["label"] == "no-result"
    assert "localizer" in row["reason"]
    assert not pacs.find("Instance", "SECRET-8")


def test_a_kill_loses_no_acknowledged_image_and_a_new_folder_duplicates_nothing(
    server, pacs, tmp_path
):
    files, options = exam_of(tmp_path, "SECRET-9"), (server.url, f"--send-to={pacs.address}")
    with Listener(tmp_path / "one", *options, quiet=1000) as listener:
        listener.send(files)
    assert len(listener.spooled()) == 6
    with Listener(tmp_path / "one", *options) as listener:
        listener.settle()
        listener.process.terminate()
        assert listener.process.wait() == 0
    assert probabilities(*pacs.reports("SECRET-9")) == predicted(server, files)
    stored = pacs.find("Instance", "SECRET-9")
    with Listener(tmp_path / "two", *options) as listener:
        listener.send(files[::-1], "-xi")
        listener.settle()
    assert "delivered" in listener.log
    assert pacs.find("Instance", "SECRET-9") == stored


def test_results_wait_for_the_pacs_and_the_spool_has_a_limit(server, tmp_path):
    pacs = Orthanc(tmp_path / "pacs")
    files, refused = exam_of(tmp_path, "WAITS", 4), exam_of(tmp_path, "REFUSED", 1)
    limit = f"--spool-limit={4.5 * files[0].stat().st_size / 1e9}"
    listener = Listener(tmp_path / "listener", server.url, f"--send-to={pacs.address}", limit)
    with listener:
        for count, batch in enumerate((files[:3], files[3:]), 1):
            listener.send(batch)
            wait_until(lambda count=count: listener.log.count("is written") == count)
        wait_until(lambda: f"cannot reach {pacs.address}" in listener.log)
    with listener:
        assert "OutOfResources" in listener.call("storescu", *refused)[1]
        wait_until(lambda: "cannot reach" in listener.log)
        assert len(listener.spooled()) == 4
        with pacs:
            listener.settle()
            (report,) = pacs.reports("WAITS")
            assert figures(report)["SLICES"] == 4
            assert "PredecessorDocumentsSequence" not in report, "the PACS never saw the first"
            listener.send(refused)
            assert listener.settle().keys() == {"WAITS", "REFUSED"}


def test_a_pacs_that_refuses_is_asked_again_for_what_it_accepts(server, tmp_path):
    answers, stored = iter([0xA700]), []

    def store(event):
        stored.append(event.dataset.Modality)
        return next(answers, 0xB000)

    pacs = AE("PACS")
    pacs.add_supported_context(pydicom.uid.SecondaryCaptureImageStorage)
    running = pacs.start_server(("127.0.0.1", 0), False, evt_handlers=[(evt.EVT_C_STORE, store)])
    address = f"--send-to=PACS@127.0.0.1:{running.server_address[1]}"
    try:
        with Listener(tmp_path, server.url, address) as listener:
            listener.send(exam_of(tmp_path, "PICKY", 1))
            listener.settle()
    finally:
        pacs.shutdown()
    assert stored == ["OT", "OT"]
    assert "refused a result with status 0xA700" in listener.log
    assert "does not accept Comprehensive SR" in listener.log


def test_scans_wait_for_the_server_and_models_are_never_mixed(exported, pacs, tmp_path):
    files, ports = exam_of(tmp_path, "UPDATE"), free_ports(3)
    updated = shutil.copytree(exported, tmp_path / "updated", symlinks=True)
    models.export(updated, models.write_checkpoints(tmp_path, models.PAIR[:1], seed=1))
    url = f"127.0.0.1:{ports[0]}"
    with Listener(tmp_path / "listener", url, f"--send-to={pacs.address}") as listener:
        listener.send(files[:5])
        wait_until(lambda: "trying again" in listener.log)
        with Server(exported, ports=ports):
            before = listener.settle()
        with Server(updated, ports=ports) as server:
            listener.send(files[5:])
            assert listener.settle() == before
            assert "send the whole exam again" in listener.log
            listener.send(files)
            listener.settle()
            _, corrected = pacs.reports("UPDATE", 2)
            assert probabilities(corrected) == predicted(server, files)


def test_a_handful_does_not_replace_what_predict_wrote(server, tmp_path):
    files, listener = exam_of(tmp_path, "BACKLOG", 4), Listener(tmp_path, server.url)
    assert run("predict", *files, "--url", server.url, "--output", listener.output).returncode == 0
    with listener:
        before = listener.settle()
        listener.send(files[:1])
        assert listener.settle() == before
        assert "the earlier result stands" in listener.log


def test_only_allowed_callers_get_in(server, tmp_path):
    allowed = ("ANYWHERE", "NAMED@localhost", "NET@127.0.0.0/8", "ELSEWHERE@127.0.0.2")
    with Listener(tmp_path, server.url, *(f"--allow={each}" for each in allowed)) as listener:
        for title in ("ANYWHERE", "NAMED", "NET"):
            assert listener.call("echoscu", "-aet", title)[0] == 0
        files = exam_of(tmp_path, "CALLER", 1)
        for title in ("ELSEWHERE", "STRANGER"):
            said = listener.call("storescu", "-aet", title, *files)[1]
            assert "Calling AE Title Not Recognized" in said
        said = listener.call("echoscu", "-aet", "NET", "-aec", "OTHER")[1]
        assert "Called AE Title Not Recognized" in said
        assert not listener.spooled()
        listener.send(files, "-aet", "NET")
        assert listener.settle().keys() == {"CALLER"}


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--host=0.0.0.0", "name each caller with --allow"),
        ("--send-to=PACS@127.0.0.1", "is not AE@HOST:PORT"),
        ("--allow=PACS@127.0.0.1:104", "is not AE, AE@HOST"),
        ("--ae-title=MORE-THAN-SIXTEEN", "is no AE title"),
        ("--quiet-period=nan", "not a number above 0"),
    ],
)
def test_wrong_usage_is_named_before_anything_starts(tmp_path, option, words):
    result = run("listen", "--output", tmp_path / "output", option)
    assert result.returncode == 2
    assert words in result.stderr
    assert not (tmp_path / "output").exists()
