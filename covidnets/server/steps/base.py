"""What the steps share: their version, and answering each request on its own."""

import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend
from numpy.typing import NDArray

from covidnets.errors import BadInputError, OverloadedError, RefusedError
from covidnets.repository import Version
from covidnets.server.binary import require_numpy_1

Request = Any
Tensors = dict[str, NDArray[Any]]


class Step:
    def initialize(self, arguments: dict[str, str]) -> None:
        require_numpy_1()
        folder = Path(arguments["model_repository"], arguments["model_version"]).resolve()
        self.version = Version.at(folder.parents[1])
        self.model = self.version.model
        self.start(arguments)

    def start(self, arguments: dict[str, str]) -> None:
        raise NotImplementedError

    def answer(self, request: Request) -> Tensors:
        raise NotImplementedError

    def execute(self, requests: list[Request]) -> list[Any]:
        return [respond(self.answer, request) for request in requests]


def respond(answer: Callable[[Request], Tensors], request: Request) -> Any:
    try:
        return backend.InferenceResponse(
            [backend.Tensor(*item) for item in answer(request).items()]
        )
    except RefusedError as refusal:
        error = backend.TritonError(str(refusal), backend.TritonError.INVALID_ARG)
    except OverloadedError as overload:
        error = backend.TritonError(str(overload), backend.TritonError.UNAVAILABLE)
    except Exception as fault:
        error = backend.TritonError(log_fault(fault), backend.TritonError.INTERNAL)
    return backend.InferenceResponse([], error)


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
