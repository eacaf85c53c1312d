"""Keeping Triton up: it reports ready even after a backend process has died or hung."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Event

import psutil

from covidnets.engine_kinds import ENGINES
from covidnets.errors import EngineError
from covidnets.repository import REBUILD, Version
from covidnets.server.binary import Triton
from covidnets.server.hangs import Queues, Watched, is_alive
from covidnets.server.process import TritonProcess

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.25
_REAPED_WITHIN_SECONDS = 2
_RESTARTS = 3


def load_seconds(version: Version) -> float:
    """How long loading may take. GPU kernels compile on first use."""
    return 600 if ENGINES[version.model.engine].gpu else 60


class Supervisor:
    """Starts Triton on one version, and again whenever part of it dies or hangs."""

    def __init__(
        self,
        triton: Triton,
        options: Sequence[str],
        addresses: Sequence[Path | tuple[str, int]],
        scratch: Path,
    ) -> None:
        self.stopping = Event()
        self._launch = partial(TritonProcess, triton, options=options, scratch=scratch)
        self._addresses, self._scratch = addresses, scratch
        self._running, self._hold = ExitStack(), ExitStack()

    def start(self, version: Version) -> None:
        self.close()
        version.verify()
        self.process = self._launch(version)
        self._running.callback(self.process.stop)
        # Triton opens its ports once every model is loaded.
        self.wait_for(
            lambda: all(map(_accepts, self._addresses)) or self.stopping.is_set(),
            load_seconds(version),
        )
        self.watch(version)

    def watch(self, version: Version) -> None:
        """Take the processes that run now as the ones that `version` needs."""
        self._hold.close()
        self._hold.enter_context(version.hold())
        self.version = version
        family = (self.process.server, *self.process.backends())
        self._watched = [Watched(process, self._scratch) for process in family]
        self._queues = Queues(self._scratch)

    def fault(self) -> str | None:
        return next(filter(None, (each.fault(CHECK_SECONDS) for each in self._watched)), None)

    def restart_if_broken(self) -> None:
        """Call every `CHECK_SECONDS`."""
        if fault := self.fault() or self._queues.fault(CHECK_SECONDS, self._watched):
            log.warning("a server process %s: restarting Triton", fault)
            # Whatever killed it, such as a lack of memory, may strike again while it loads.
            for _ in range(_RESTARTS - 1):
                with suppress(EngineError):
                    return self.start(self.version)
            self.start(self.version)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait while models load or unload, when backend processes rightly come and go."""
        checked = started = time.monotonic()
        dead_since: dict[psutil.Process, float] = {}
        while not condition():
            now = time.monotonic()
            if now > checked + CHECK_SECONDS:
                # Triton reaps a backend that it stopped itself; one that lingers has crashed.
                dead = [backend for backend in self.process.backends() if not is_alive(backend)]
                dead_since = {backend: dead_since.get(backend, now) for backend in dead}
                checked = now
            crashed = now - min(dead_since.values(), default=now) > _REAPED_WITHIN_SECONDS
            if crashed or not is_alive(self.process.server):
                raise EngineError(
                    f"Triton stopped while loading the models. If an engine is at fault: {REBUILD}"
                )
            if now > started + seconds:
                raise EngineError(f"Triton did not load the models within {seconds:.0f} s")
            time.sleep(0.02)

    def close(self) -> None:
        self._running.close()
        self._hold.close()


def _accepts(address: Path | tuple[str, int]) -> bool:
    if isinstance(address, Path):
        return address.is_socket()
    try:
        socket.create_connection(address, timeout=1).close()
    except OSError:
        return False
    return True
