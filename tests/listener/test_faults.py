"""Failures that cannot be brought about from outside at a chosen moment."""

import errno
from contextlib import closing

import pydicom
import pytest
from pynetdicom import AE

from covidnets import Client
from covidnets.app.listener import receiver
from covidnets.app.listener.exams import Exams
from covidnets.app.listener.spool import Spool
from covidnets.client.transport import Transport
from covidnets.errors import BadInputError, CovidNetsError
from covidnets.reports.output import ResultsFolder
from covidnets.scans.sources import find_sources
from tests.listener.nodes import exam_of
from tests.servers import free_ports


@pytest.fixture
def spool(tmp_path):
    return Spool(tmp_path / "spool", 1e9)


def stored(spool, file):
    return spool.store(next(find_sources([file])), file.read_bytes())


def test_an_image_that_comes_during_delivery_is_not_deleted(spool, tmp_path):
    first, late = exam_of(tmp_path, "A", 2)
    arrival = spool.arrival(name := stored(spool, first))
    stored(spool, late)
    stored(spool, late)
    spool.remove(name, arrival)
    assert len(spool.files(name)) == len(list(spool.root.glob("*/*"))) == 2


@pytest.mark.parametrize(("failures", "status"), [(2, "ok"), (11, "error")])
def test_a_failing_server_is_asked_again_but_not_for_ever(
    spool, server, tmp_path, monkeypatch, failures, status
):
    def fail(*_):
        raise BadInputError("the server failed")

    name = stored(spool, *exam_of(tmp_path, "A", 1))
    with Client(server.url) as client, ResultsFolder(tmp_path / "results") as results:
        exams = Exams(spool, client, results, "COVIDNETS", None)
        monkeypatch.setattr(Transport, "infer", fail)
        for _ in range(min(failures, 10)):
            with pytest.raises(CovidNetsError, match="the server failed"):
                exams.classify(name)
        if failures < 10:
            monkeypatch.undo()
        history, _ = exams.classify(name)
    assert [answer.record.status for answer in history.answers.values()] == [status]


def test_what_cannot_be_kept_is_not_acknowledged(spool, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def send(dataset):
        association = sender.associate(*address, ae_title="COVIDNETS")
        status = association.send_c_store(dataset).get("Status")
        association.release()
        return status

    monkeypatch.setattr(pydicom.config.settings, "reading_validation_mode", pydicom.config.WARN)
    image, address = pydicom.dcmread(*exam_of(tmp_path, "A", 1)), ("127.0.0.1", *free_ports(1))
    nobodys = pydicom.Dataset()
    nobodys.SOPClassUID, nobodys.SOPInstanceUID = image.SOPClassUID, image.SOPInstanceUID
    nobodys.file_meta, sender = image.file_meta, AE()
    sender.add_requested_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID)
    with closing(receiver.Receiver(spool, address, "COVIDNETS", [])):
        assert send(nobodys) == 0xC000
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", fail)
            assert send(image) == 0xA700
        with monkeypatch.context() as patch:
            patch.setattr(receiver, "_LARGEST_OBJECT", 100_000)
            assert send(image) is None
        assert not list(spool.root.glob("*/*"))
        assert send(image) == 0
