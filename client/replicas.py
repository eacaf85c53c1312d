"""The servers behind the caller's URLs, and which of them are up.

Each address of a name is a replica of its own. On one channel to them all, a healthy server
would answer the probe, and the retry would go to the one that is shutting down.
"""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import Condition, Event, Thread
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from covidnets.errors import ServerUnreachableError, UsageError
from covidnets.protocol import SLICE_MODEL

_PROBE_EVERY_SECONDS = 0.5
_PROBE_TIMEOUT_SECONDS = 5
_LOOK_UP_EVERY_SECONDS = 2
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A new channel must be a new connection, which a load balancer may send to another server.
    ("grpc.use_local_subchannel_pool", 1),
    # For the targets that only gRPC can resolve.
    ("grpc.lb_policy_name", "round_robin"),
    # Scans go where the caller said, not through a proxy that happens to be in the environment.
    ("grpc.enable_http_proxy", 0),
]


class Replica:
    def __init__(self, url: str, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.url, self._address, self._credentials = url, address, credentials
        self.channel: grpc.Channel | None = None
        self.up = False
        self.in_flight = 0
        self.next_probe = 0.0
        self.problem = "no answer"

    def connect(self) -> None:
        self.close()
        # The certificate must bear the name that the caller gave.
        named = [("grpc.default_authority", self.url)] if self._address != self.url else []
        options = [*_CHANNEL_OPTIONS, *named]
        self.channel = (
            grpc.secure_channel(self._address, self._credentials, options)
            if self._credentials
            else grpc.insecure_channel(self._address, options)
        )
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)

    def close(self) -> None:
        if self.channel:
            self.channel.close()

    def lose(self, problem: str) -> None:
        self.up, self.problem = False, problem
        self.next_probe = time.monotonic() + _PROBE_EVERY_SECONDS


class Replicas:
    """Waits `first_patience` for a first server, and `patience` for one to come back."""

    def __init__(
        self,
        urls: Sequence[str],
        credentials: grpc.ChannelCredentials | None,
        first_patience: float,
        patience: float,
    ) -> None:
        for url in urls:
            if url.lower().startswith(("http:", "https:")) or not url.rpartition(":")[2].isdigit():
                raise UsageError(f"give the server's gRPC address as HOST:PORT, not {url!r}")
        self.closed = Event()
        self._credentials, self._wait, self._patience = credentials, first_patience, patience
        self._changed = Condition()
        # The replicas of each URL, by address.
        self._listed: dict[str, dict[str, Replica]] = {
            url.removeprefix("dns:///"): {} for url in urls
        }
        # Those that their name no longer lists, until their calls have ended.
        self._unlisted: list[Replica] = []
        self._next_look_up = dict.fromkeys(self._listed, 0.0)

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            everyone = [*self._all(), *self._unlisted]
        for replica in everyone:
            replica.close()

    @contextmanager
    def least_busy(self, prefer: Replica | None) -> Iterator[Replica]:
        replica = self._acquire(prefer)
        try:
            yield replica
        finally:
            with self._changed:
                replica.in_flight -= 1

    def _all(self) -> list[Replica]:
        return [replica for found in self._listed.values() for replica in found.values()]

    def _acquire(self, prefer: Replica | None) -> Replica:
        deadline = time.monotonic() + self._wait
        with self._changed:
            while not self.closed.is_set():
                self._refresh()
                if up := [replica for replica in self._all() if replica.up]:
                    chosen = min(up, key=lambda replica: (replica is not prefer, replica.in_flight))
                    chosen.in_flight += 1
                    self._wait = self._patience
                    return chosen
                if time.monotonic() > deadline:
                    # Calls queued behind this one need not each wait as long again.
                    self._wait = min(self._patience, _PROBE_EVERY_SECONDS * 2)
                    break
                self._changed.wait(0.1)
            problems = "; ".join(
                f"{url}: {' or '.join({each.problem for each in found.values()}) or 'no address'}"
                for url, found in self._listed.items()
            )
        raise ServerUnreachableError(f"cannot reach a covidnets server ({problems})")

    def _refresh(self) -> None:
        now = time.monotonic()
        for url, due in self._next_look_up.items():
            if now >= due:
                self._next_look_up[url] = float("inf")
                Thread(target=self._look_up, args=[url], daemon=True).start()
        for replica in self._all():
            # Connecting again would cancel the calls that a draining server still answers.
            if not replica.up and not replica.in_flight and now >= replica.next_probe:
                replica.connect()
                replica.in_flight += 1
                request = service_pb2.ModelReadyRequest(name=SLICE_MODEL)
                probe = replica.stub.ModelReady.future(request, _PROBE_TIMEOUT_SECONDS)
                probe.add_done_callback(partial(self._probed, replica))

    def _probed(self, replica: Replica, probe: Any) -> None:
        with self._changed:
            replica.in_flight -= 1
            if probe.code() is not grpc.StatusCode.OK:
                replica.lose(probe.details())
            elif not probe.result().ready:
                replica.lose("the model is not ready")
            else:
                replica.up = True
            self._changed.notify_all()

    def _look_up(self, url: str) -> None:
        addresses = _addresses(url)
        with self._changed:
            self._next_look_up[url] = time.monotonic() + _LOOK_UP_EVERY_SECONDS
            # A name server that fails takes no replica away.
            if addresses:
                known = self._listed[url]
                self._listed[url] = {
                    address: known.get(address) or Replica(url, address, self._credentials)
                    for address in addresses
                }
                self._unlisted += [known[address] for address in known.keys() - addresses]
            for replica in [each for each in self._unlisted if not each.in_flight]:
                self._unlisted.remove(replica)
                replica.close()
            self._changed.notify_all()


def _addresses(url: str) -> list[str]:
    host, _, port = url.rpartition(":")
    if ":" in host or host == "unix":
        # An IPv6 address, a Unix socket, or another of gRPC's schemes.
        return [url]
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    hosts = dict.fromkeys(str(address[0]) for *_, address in found)
    return [f"[{each}]:{port}" if ":" in each else f"{each}:{port}" for each in hosts]
