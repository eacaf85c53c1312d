"""gRPC calls that outlast overload, restarts and the loss of a replica."""

import itertools
import random
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Condition, Event, Lock
from typing import Any

import grpc
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

from covidnets.errors import BadInputError, ServerUnreachableError, UsageError
from covidnets.protocol import SLICE_MODEL

_TIMEOUT_SECONDS = 60
_FIRST_CONTACT_SECONDS = 3
_PROBE_EVERY_SECONDS = 0.5
_PROBE_TIMEOUT_SECONDS = 5
_OVERLOAD_SECONDS = 600
_ATTEMPTS = 5
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A name with several addresses, such as a headless Kubernetes service, spreads the load too.
    ("grpc.lb_policy_name", "round_robin"),
    # Scans go where the caller said, not through a proxy that happens to be in the environment.
    ("grpc.enable_http_proxy", 0),
]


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


class Replica:
    def __init__(self, url: str, tls: Tls | None) -> None:
        if url.lower().startswith(("http://", "https://")) or not url.rpartition(":")[2].isdigit():
            raise UsageError(f"give the server's gRPC address as HOST:PORT, not {url!r}")
        self.url = url
        self.channel = (
            grpc.secure_channel(url, tls.credentials(), _CHANNEL_OPTIONS)
            if tls
            else grpc.insecure_channel(url, _CHANNEL_OPTIONS)
        )
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)
        self.up = False
        self.in_flight = 0
        self.next_probe = 0.0
        self.probe: Any = None
        self.problem = "no answer"


class Transport:
    """Safe to call from many threads. The server keeps no state, so any call may be repeated."""

    def __init__(self, urls: Sequence[str], tls: Tls | None, timeout: float | None) -> None:
        self._replicas = [Replica(url, tls) for url in urls]
        self._timeout = timeout or _TIMEOUT_SECONDS
        self._patience = timeout or _FIRST_CONTACT_SECONDS
        self._changed = Condition()
        self._closed = Event()
        self._one_at_a_time = Lock()

    def close(self) -> None:
        self._closed.set()
        for replica in self._replicas:
            replica.channel.close()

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
        give_up = time.monotonic() + _OVERLOAD_SECONDS
        for refusals in itertools.count():
            replica = self._acquire(prefer)
            try:
                return InferResult(replica.stub.ModelInfer(request, timeout=self._timeout)), replica
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT and not _is_unloaded(error):
                    raise BadInputError(error.details()) from None
                if not _is_overload(error):
                    replica.up, replica.problem = False, error.details() or error.code().name
                    replica.next_probe = time.monotonic() + _PROBE_EVERY_SECONDS
                    raise
            finally:
                with self._changed:
                    replica.in_flight -= 1
            if time.monotonic() > give_up:
                break
            self._closed.wait(random.uniform(0.5, 1) * min(0.1 * 2 ** min(refusals, 6), 4))
        raise ServerUnreachableError(f"{replica.url} stayed overloaded for {_OVERLOAD_SECONDS} s")

    def _acquire(self, prefer: Replica | None) -> Replica:
        """The least busy replica that is up, after waiting for one if need be."""
        deadline = time.monotonic() + self._patience
        with self._changed:
            while not self._closed.is_set():
                self._probe_those_down()
                if up := [replica for replica in self._replicas if replica.up]:
                    chosen = min(up, key=lambda replica: (replica is not prefer, replica.in_flight))
                    chosen.in_flight += 1
                    self._patience = self._timeout
                    return chosen
                if time.monotonic() > deadline:
                    # Calls queued behind this one need not each wait as long again.
                    self._patience = min(self._timeout, _PROBE_EVERY_SECONDS * 2)
                    break
                self._changed.wait(0.1)
        problems = "; ".join(f"{replica.url}: {replica.problem}" for replica in self._replicas)
        raise ServerUnreachableError(f"cannot reach a covidnets server ({problems})")

    def _probe_those_down(self) -> None:
        for replica in self._replicas:
            if not replica.up and replica.probe is None and time.monotonic() >= replica.next_probe:
                request = service_pb2.ModelReadyRequest(name=SLICE_MODEL)
                replica.probe = replica.stub.ModelReady.future(request, _PROBE_TIMEOUT_SECONDS)
                replica.probe.add_done_callback(partial(self._probed, replica))

    def _probed(self, replica: Replica, probe: Any) -> None:
        with self._changed:
            if probe.code() is grpc.StatusCode.OK:
                replica.up, replica.problem = probe.result().ready, "the model is not ready"
            else:
                replica.problem = probe.details()
            replica.probe, replica.next_probe = None, time.monotonic() + _PROBE_EVERY_SECONDS
            self._changed.notify_all()


def _is_overload(error: grpc.RpcError) -> bool:
    return error.code() is grpc.StatusCode.UNAVAILABLE and "queue size" in (error.details() or "")


def _is_unloaded(error: grpc.RpcError) -> bool:
    return "unknown model" in (error.details() or "")
