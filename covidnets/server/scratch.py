"""The private folder of one Triton: its sockets, and numbers that its processes share."""

import http.client
import mmap
import os
import re
import socket
import tempfile
import uuid
from collections import Counter
from contextlib import closing
from pathlib import Path

# Tells the steps where the folder is. A Triton that someone else started has none.
VARIABLE = "COVIDNETS_SCRATCH"
WAITING, EXECUTED = "pending_request_count", "exec_count"
# A model on a GPU has a label before its name.
_METRIC = re.compile(rf'^nv_inference_({WAITING}|{EXECUTED}){{\S*model="(\w+)"\S* (\S+)', re.M)


def scratch_path() -> Path:
    """A name for a private folder, that suits a Unix socket and Triton's unquoted commands."""
    parent = tempfile.gettempdir()
    return Path(
        parent if re.fullmatch(r"[\w./-]{1,60}", parent, re.ASCII) else "/tmp",
        f"covidnets-{uuid.uuid4().hex[:16]}",
    )


def own_scratch() -> Path | None:
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


def shared_integers(scratch: Path | None, name: str, count: int) -> memoryview:
    """Zero at first, and the same for every process that asks for this name."""
    if scratch is None:
        return memoryview(bytearray(8 * count)).cast("q")
    with (scratch / name).open("a+b") as file:
        file.truncate(8 * count)
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def request_counts(scratch: Path) -> Counter[tuple[str, str]]:
    """`WAITING` and `EXECUTED` by model, from Triton's metrics. Empty if it does not answer."""
    counts: Counter[tuple[str, str]] = Counter()
    for kind, model, value in _METRIC.findall(fetch(scratch / "metrics", "/metrics") or ""):
        counts[kind, model] += int(float(value))
    return counts


def fetch(socket_path: Path, path: str) -> str | None:
    """What Triton answers to an HTTP GET, if it succeeds."""
    with closing(http.client.HTTPConnection("triton")) as connection:
        try:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(5)
            connection.sock.connect(str(socket_path))
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == http.client.OK else None
        except (OSError, http.client.HTTPException):
            return None
