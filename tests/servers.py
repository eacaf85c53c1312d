"""Running `covidnets` as users do, and calling its server as any Triton client would."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from covidnets.files import sha256_of
from covidnets.server.hangs import is_alive

COVIDNETS = [sys.executable, "-m", "covidnets"]
# Only a bound on hanging: no test measures speed.
PATIENCE = 120
INFER = "/v2/models/covidnets/infer"
ONE_FILE = {"Inference-Header-Content-Length": "0"}
_SHARED_MEMORY = Path("/dev/shm")
_SCRATCH = re.compile(r"/.*/covidnets-\w+")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run(*arguments, **options):
    command = [*COVIDNETS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def free_ports(count):
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def claims_of(processes):
    """How the names begin of what these processes keep in shared memory and temporary folders.

    Servers that other tests run at the same time have other names.
    """
    claims = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            mapped = (Path(each.path) for each in process.memory_maps())
            claims.update(path for path in mapped if path.parent == _SHARED_MEMORY)
            for folder in map(Path, filter(_SCRATCH.fullmatch, process.cmdline())):
                claims |= {folder, _SHARED_MEMORY / folder.name}
    return claims


def leftovers(claims):
    return {path for claim in claims for path in claim.parent.glob(f"{claim.name}*")}


def http(port, path, body=None, headers=(), host="127.0.0.1"):
    request = urllib.request.Request(f"http://{host}:{port}{path}", body, dict(headers))
    try:
        with _DIRECT.open(request, timeout=PATIENCE) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except OSError:
        return None, b""


def rows(values):
    return np.array([[value] for value in values], object)


def inputs_of(tensors):
    return [
        triton.InferInput(
            name, list(array.shape), np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array)
        for name, array in tensors.items()
    ]


def amend(repository, model, code):
    """Add to the Python of an exported model, to make it misbehave."""
    manifest, name = repository / "current/release.json", f"{model}/1/model.py"
    with (repository / "current" / name).open("a") as file:
        file.write(textwrap.dedent(code))
    release = json.loads(manifest.read_text())
    release["sha256"][name] = sha256_of(repository / "current" / name)
    manifest.write_text(json.dumps(release))


def hold(repository, model, gate):
    """While the file `gate` exists, the model keeps what it gets, and adds a dot a request."""
    holding = f"""
        import os, time

        class TritonPythonModel(TritonPythonModel):
            def execute(self, requests):
                if os.path.exists({str(gate)!r}):
                    with open({str(gate)!r}, "a") as file:
                        file.write("." * len(requests))
                while os.path.exists({str(gate)!r}):
                    time.sleep(0.02)
                return super().execute(requests)
    """
    amend(repository, model, holding)


class Server:
    def __init__(self, repository, *options, ports=None, host="127.0.0.1"):
        self.ports = self.grpc_port, self.http_port, self.metrics_port = ports or free_ports(3)
        self.host, self.url = host, f"{host}:{self.grpc_port}"
        self.command = [*COVIDNETS, "serve", f"--repository={repository}", f"--host={host}"]
        self.command += map(str, options)
        self.command += [
            f"--{name}-port={port}"
            for name, port in zip(("grpc", "http", "metrics"), self.ports, strict=True)
        ]

    def __enter__(self):
        with ExitStack() as stack:
            self._output = stack.enter_context(tempfile.NamedTemporaryFile())
            self.process = subprocess.Popen(self.command, stdout=self._output, stderr=self._output)
            stack.callback(self.kill)
            wait_until(lambda: "serving" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
            self.grpc = stack.enter_context(triton.InferenceServerClient(self.url))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def log(self):
        return Path(self._output.name).read_text()

    def ready(self):
        return http(self.http_port, "/v2/models/covidnets/ready", host=self.host)[0] == 200

    def metrics(self):
        return http(self.metrics_port, "/metrics", host=self.host)[1].decode()

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def processes(self):
        return [psutil.Process(self.process.pid), *self.family()]

    def triton(self):
        return next(each for each in self.family() if each.name() == "tritonserver")

    def backend(self, model):
        return next(each for each in self.family() if f"/{model}/" in " ".join(each.cmdline()[:2]))

    def kill(self):
        family = self.family()
        self.process.kill()
        self.process.wait()
        wait_until(lambda: not any(map(is_alive, family)))

    def infer(self, model, **tensors):
        return self.grpc.infer(model, inputs_of(tensors), client_timeout=PATIENCE)

    def classify(self, *files):
        return self.infer("covidnets", IMAGE=rows(files))

    def verdict(self, records):
        answer = self.infer("covidnets_study", RECORDS=np.array([list(records)], object))
        return json.loads(answer.as_numpy("VERDICT").item())
