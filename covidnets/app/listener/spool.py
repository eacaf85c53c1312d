"""Received files, on disk from before they are acknowledged until their result is delivered."""

import errno
import os
import re
import shutil
import threading
import time
from pathlib import Path

from covidnets.client.identity import digest, exam_of, number_of
from covidnets.files import remove_partial_files, write_atomically
from covidnets.scans.sources import Source


def image_of(path: str) -> str:
    """What every copy of a spooled slice has in common: its name without the time of arrival."""
    return re.sub(r"-\d+\.dcm", "", Path(path).name)


class Spool:
    """A folder for each exam. Files never change: an image that comes again gets a new one."""

    def __init__(self, root: Path, limit_bytes: float) -> None:
        root.mkdir(0o700, exist_ok=True)
        remove_partial_files(root)
        self.root, self._limit = root, limit_bytes
        self._lock = threading.Lock()
        self._size = sum(file.stat().st_size for file in root.glob("*/*.dcm"))
        # Senders that a restart cut off get the whole quiet period to come back.
        self._arrivals = {each.name: time.monotonic() for each in root.iterdir() if each.is_dir()}

    def store(self, source: Source, content: bytes) -> str:
        """Return the exam's name once the file would survive a power cut, or raise OSError."""
        # Names are digests, so they neither show a patient nor leave the folder.
        exam, header = exam_of(source), source.header
        # Some anonymisers give every image of a series the same UID.
        image = digest(
            header.series_uid, header.sop_uid, header.acquisition_number, number_of(header)
        )
        with self._lock:
            if self._size + len(content) > self._limit:
                raise OSError(errno.ENOSPC, "the spool is at its limit")
            write_atomically(self.root / exam / f"{image}-{time.time_ns()}.dcm", content)
            self._size += len(content)
            is_new, self._arrivals[exam] = exam not in self._arrivals, time.monotonic()
            _sync(self.root / exam)
            if is_new:
                _sync(self.root)
        return exam

    def exams(self) -> list[str]:
        """Those that have waited longest come first."""
        with self._lock:
            return sorted(self._arrivals, key=self.arrival)

    def arrival(self, exam: str) -> float:
        """When its last image came, on the monotonic clock."""
        return self._arrivals[exam]

    def files(self, exam: str) -> list[Path]:
        """The newest copy of each image. Older ones are deleted."""
        with self._lock:
            found = sorted((self.root / exam).glob("*.dcm"))
            newest = list({image_of(file.name): file for file in found}.values())
            self._delete(set(found) - set(newest))
        return newest

    def remove(self, exam: str, arrival: float) -> None:
        """Delete an exam, unless an image has come since `arrival`."""
        with self._lock:
            if self._arrivals[exam] == arrival:
                self._delete(set((self.root / exam).glob("*.dcm")))
                shutil.rmtree(self.root / exam, ignore_errors=True)
                del self._arrivals[exam]

    def _delete(self, files: set[Path]) -> None:
        for file in files:
            size = file.stat().st_size
            file.unlink()
            self._size -= size


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
