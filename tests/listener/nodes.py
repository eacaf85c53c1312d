"""A real Orthanc, DCMTK's senders and `covidnets listen`, all on loopback."""

import csv
import io
import json
import shutil
import subprocess

import pydicom
import pytest

from tests import samples
from tests.servers import COVIDNETS, PATIENCE, free_ports, http, wait_until


def program(name, package):
    return (
        shutil.which(name)
        or shutil.which(name, path="/usr/sbin")
        or pytest.skip(f"needs {package}")
    )


def exam_of(folder, patient, count=6, series=1, **attributes):
    """Write a series of this patient's own study, and return its files from the feet up."""
    own = {"PatientID": patient, "StudyInstanceUID": samples.make_uid(patient)}
    name = f"{patient}-{series}"
    return samples.write_series(folder / name, count, seed=1, step=12, **own | attributes)


class Process:
    """Can be killed and started again."""

    def __init__(self, folder, command, is_ready):
        folder.mkdir(exist_ok=True)
        self.folder, self._command, self._is_ready = folder, list(map(str, command)), is_ready

    def __enter__(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        try:
            wait_until(lambda: self._is_ready() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()


class Orthanc(Process):
    def __init__(self, folder, **settings):
        self.http_port, self.port = free_ports(2)
        self.address = f"PACS@127.0.0.1:{self.port}"
        command = [program("Orthanc", "orthanc"), folder / "orthanc.json"]
        super().__init__(folder, command, lambda: http(self.http_port, "/system")[0] == 200)
        defaults = {
            "HttpPort": self.http_port,
            "DicomPort": self.port,
            "DicomAet": "PACS",
            "DicomCheckCalledAet": True,
            "DicomAssociationCloseDelay": 0,
            "StorageDirectory": str(folder),
            "IndexDirectory": str(folder),
            "SyncStorageArea": False,
        }
        (folder / "orthanc.json").write_text(json.dumps(defaults | settings))

    def call(self, path, body=None):
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        status, answer = http(self.http_port, path, body, {"Content-Type": "text/plain"})
        assert status == 200, answer
        return answer

    def find(self, level, patient, **query):
        question = {"Level": level, "Query": {"PatientID": patient, **query}}
        return json.loads(self.call("/tools/find", question))

    def objects(self, patient, modality):
        found = self.find("Instance", patient, Modality=modality)
        files = (self.call(f"/instances/{each}/file") for each in found)
        return sorted((pydicom.dcmread(io.BytesIO(file)) for file in files), key=_created)

    def reports(self, patient, count=1):
        """Once there are so many, oldest first."""
        wait_until(lambda: len(self.find("Instance", patient, Modality="SR")) >= count)
        return self.objects(patient, "SR")


class Listener(Process):
    def __init__(self, folder, url, *options, port=None, quiet=0.3):
        self.port, self.output = port or free_ports(1)[0], folder / "output"
        command = [*COVIDNETS, "listen", f"--output={self.output}", f"--port={self.port}"]
        command += [f"--url={url}", f"--quiet-period={quiet}", *options]
        super().__init__(folder, command, lambda: "listening" in self.log)

    def call(self, tool, *arguments):
        """DCMTK's exit code and messages. Later options replace earlier ones."""
        command = [program(tool, "dcmtk"), "-v", "-aec", "COVIDNETS", "127.0.0.1", self.port]
        done = subprocess.run(
            list(map(str, [*command, *arguments])), capture_output=True, timeout=PATIENCE
        )
        return done.returncode, (done.stdout + done.stderr).decode(errors="replace")

    def send(self, files, *options):
        code, said = self.call("storescu", *options, *files)
        assert (code, said.count("Store Response (Success)")) == (0, len(files)), said

    def spooled(self):
        return list((self.output / "spool").glob("*/*.dcm"))

    def settle(self):
        """Wait until every exam is delivered and deleted, and return the rows by patient."""
        wait_until(lambda: not any((self.output / "spool").iterdir()))
        with (self.output / "exams.csv").open(encoding="utf-8-sig") as table:
            rows = list(csv.DictReader(table))
        by_patient = {row["patient_id"]: row for row in rows}
        assert len(by_patient) == len(rows)
        return by_patient


def _created(dataset):
    return dataset.ContentDate, dataset.ContentTime
