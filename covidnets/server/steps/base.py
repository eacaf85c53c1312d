"""What the Python models share: their version, and answering each request on its own."""

import os
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend
from numpy.typing import NDArray

from covidnets.errors import BadInputError, OverloadedError, RefusedError
from covidnets.repository import Version
from covidnets.server.admission import BACKLOG, DirectQueue
from covidnets.server.binary import Triton
from covidnets.server.hangs import Jobs

Request = Any
Response = Any
Tensors = dict[str, NDArray[Any]]
# Triton sends a batch's answers when all are ready, and the next steps sit idle until then.
# An answer that took this long is worth the cost of a message of its own.
_SEND_ALONE_SECONDS = 0.002


class PythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        Triton(Path(f"/proc/{os.getppid()}/exe").resolve(), bundled=False).check_numpy()
        folder = Path(arguments["model_repository"], arguments["model_version"]).resolve()
        self.version = Version.at(folder.parents[1])
        self.model = self.version.model
        self.jobs = Jobs()
        self._direct = DirectQueue(arguments["model_name"])
        self.start(arguments)

    def start(self, arguments: dict[str, str]) -> None:
        raise NotImplementedError

    def answer(self, request: Request) -> Tensors:
        raise NotImplementedError

    def admit(self, request: Request, behind: int) -> None:
        """An ensemble's requests are admitted once, by ticket, and never refused halfway."""
        if not _from_an_ensemble(request):
            self._direct.admit(behind)

    def execute(self, requests: list[Request]) -> list[Response | None]:
        # Held back, an oversized batch's answers fill the backlog, so that its rest is refused.
        eager = sum(map(_rows, requests)) <= BACKLOG
        responses = []
        for index, request in enumerate(requests):
            started, behind = time.monotonic(), len(requests) - index - 1
            with self.jobs.working_on(rows=1):
                try:
                    self.admit(request, behind)
                    response = success(self.answer(request))
                except Exception as error:
                    response = failure(error)
                if eager and behind and time.monotonic() > started + _SEND_ALONE_SECONDS:
                    sender = request.get_response_sender()
                    sender.send(response, backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                    response = None
            responses.append(response)
        return responses


def _rows(request: Request) -> int:
    return max((int(tensor.shape()[0]) for tensor in request.inputs()), default=0)


def _from_an_ensemble(request: Request) -> bool:
    if (ticket := optional_input(request, "TICKET")) is not None:
        return bool(ticket.any())
    names = ("SKIP", "ENSEMBLE_IMAGE", "ENSEMBLE_CANVAS")
    return any(tensor.name() in names for tensor in request.inputs())


def success(tensors: Tensors) -> Response:
    return backend.InferenceResponse([backend.Tensor(*item) for item in tensors.items()])


def failure(error: Exception) -> Response:
    if isinstance(error, RefusedError):
        reason = backend.TritonError(str(error), backend.TritonError.INVALID_ARG)
    elif isinstance(error, OverloadedError):
        reason = backend.TritonError(str(error), backend.TritonError.UNAVAILABLE)
    else:
        reason = backend.TritonError(log_fault(error), backend.TritonError.INTERNAL)
    return backend.InferenceResponse([], reason)


def log_fault(fault: Exception) -> str:
    """Log where it happened, but not its message, which may quote a patient's file."""
    summary = f"internal error ({type(fault).__name__})"
    backend.Logger.log_error(f"{summary}\n{''.join(traceback.format_tb(fault.__traceback__))}")
    return summary


def optional_input(request: Request, name: str) -> NDArray[Any] | None:
    tensor = backend.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()


def required_input(request: Request, name: str, *row_shape: int) -> NDArray[Any]:
    """Triton checks types and ranks; the sizes that a config leaves open are checked here."""
    array = optional_input(request, name)
    if array is None or array.shape[1 : 1 + len(row_shape)] != row_shape or not array.size:
        raise BadInputError(f"{name} must hold rows of shape {list(row_shape) or 'above zero'}")
    return array


def text_rows(values: Iterable[str | bytes]) -> NDArray[np.object_]:
    return np.array(
        [[value.encode() if isinstance(value, str) else value] for value in values], "O"
    )


class Counter:
    """A Prometheus counter on Triton's metrics port, with one label beside the version."""

    def __init__(self, name: str, description: str, label: str, version: int) -> None:
        self._family = backend.MetricFamily(name, description, backend.MetricFamily.COUNTER)
        self._label, self._version = label, str(version)
        self._metrics: dict[str, Any] = {}

    def add(self, value: str, count: int = 1) -> None:
        if value not in self._metrics:
            labels = {self._label: value, "version": self._version}
            self._metrics[value] = self._family.Metric(labels)
        self._metrics[value].increment(count)
