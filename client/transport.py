"""gRPC calls that outlast overload, restarts and the loss of a replica."""

import itertools
import random
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

import grpc
from tritonclient.grpc import InferResult

from covidnets.client.replicas import Replica, Replicas
from covidnets.errors import BadInputError, ServerUnreachableError, UsageError

__all__ = ["Replica", "Tls", "Transport"]

_TIMEOUT_SECONDS = 60
_FIRST_CONTACT_SECONDS = 3
_REFUSED_SECONDS = 600
_ATTEMPTS = 5


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, public authorities are trusted; the other two are for mutual TLS."""

    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise UsageError("a TLS certificate and its key go together")

    def credentials(self) -> grpc.ChannelCredentials:
        try:
            files = [
                Path(path).read_bytes() if path else None
                for path in (self.ca, self.key, self.certificate)
            ]
        except OSError as error:
            raise UsageError(f"cannot read a TLS file: {error}") from error
        return grpc.ssl_channel_credentials(*files)


class Transport:
    """Safe to call from many threads. The server keeps no state, so any call may be repeated."""

    def __init__(self, urls: Sequence[str], tls: Tls | None, timeout: float | None) -> None:
        self._timeout = timeout or _TIMEOUT_SECONDS
        credentials = tls.credentials() if tls else None
        patience = timeout or _FIRST_CONTACT_SECONDS
        self._replicas = Replicas(urls, credentials, patience, self._timeout)
        self._one_at_a_time = Lock()

    def close(self) -> None:
        self._replicas.close()

    def infer(self, request: Any, prefer: Replica | None = None) -> tuple[InferResult, Replica]:
        for attempt in range(_ATTEMPTS):
            # Repeats run singly, so an input that crashes the server takes no others with it.
            with self._one_at_a_time if attempt else nullcontext():
                try:
                    return self._infer_when_admitted(request, prefer)
                except grpc.RpcError as error:
                    status = error.code().name
        raise BadInputError(f"the server failed {_ATTEMPTS} times on this input ({status})")

    def _infer_when_admitted(
        self, request: Any, prefer: Replica | None
    ) -> tuple[InferResult, Replica]:
        """Being turned away is no fault of the input's, so it does not count as an attempt."""
        started = time.monotonic()
        for refusals in itertools.count():
            with self._replicas.least_busy(prefer) as replica:
                try:
                    reply = replica.stub.ModelInfer(request, timeout=self._timeout)
                    return InferResult(reply), replica
                except grpc.RpcError as error:
                    code, problem = error.code(), error.details() or error.code().name
                    overloaded = code is grpc.StatusCode.UNAVAILABLE and "queue size" in problem
                    draining = "unknown model" in problem
                    if code is grpc.StatusCode.INVALID_ARGUMENT and not draining:
                        raise BadInputError(problem) from None
                    if not overloaded:
                        replica.lose(problem)
                        if not draining:
                            raise
            if time.monotonic() > started + _REFUSED_SECONDS:
                break
            if overloaded:
                pause = min(0.1 * 2 ** min(refusals, 6), 4)
                self._replicas.closed.wait(random.uniform(0.5, 1) * pause)
        raise ServerUnreachableError(f"{replica.url} refused for {_REFUSED_SECONDS} s: {problem}")
