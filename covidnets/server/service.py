"""The long-running server: follows the repository's current version, and drains before it stops."""

import logging
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

from covidnets.errors import EngineError, UsageError
from covidnets.repository import Repository, Version
from covidnets.server.binary import find_triton
from covidnets.server.endpoints import MAX_HTTP_BYTES, Endpoints
from covidnets.server.gateway import gateway
from covidnets.server.hangs import command, is_alive
from covidnets.server.scratch import fetch, scratch_path
from covidnets.server.stage import PUBLIC_MODELS, can_share_a_server, steps_of
from covidnets.server.supervisor import CHECK_SECONDS, Supervisor, load_seconds

log = logging.getLogger(__name__)

# Polling leaves Triton's model-loading API switched off altogether.
_POLLING = ["--model-control-mode=poll", "--repository-poll-secs=1"]
_DRAIN_SECONDS = 25


class Service:
    def __init__(self, repository: Repository, endpoints: Endpoints) -> None:
        triton = find_triton()
        if endpoints.faces_a_network and not triton.safe_on_a_network:
            raise UsageError(
                "this Triton is not known to be release 25.07 or later, and earlier ones have "
                "published remote-code-execution flaws, so it listens on loopback only. "
                "To serve a network, use the container in deploy/ (see docs/deployment.md)."
            )
        endpoints.check()
        self._repository, self._listeners = repository, endpoints.listeners
        self._scratch = scratch_path()
        self._routes = endpoints.http_routes(self._scratch)
        options = [*endpoints.options(self._scratch), *_POLLING]
        if triton.safe_on_a_network:
            # Those releases have a limit of their own, of 64 MiB.
            options.append(f"--http-max-input-size={MAX_HTTP_BYTES}")
        addresses: list[Path | tuple[str, int]] = [self._listeners["grpc"], *self._routes.values()]
        self._supervisor = Supervisor(triton, options, addresses, self._scratch)

    def run(self, version: Version) -> None:
        """Serve until SIGTERM or Ctrl-C."""
        supervisor = self._supervisor
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: supervisor.stopping.set())
        with ExitStack() as stack:
            stack.callback(supervisor.close)
            supervisor.start(version)
            stack.enter_context(gateway(self._routes))
            self._announce()
            seen = version.path
            while not supervisor.stopping.wait(CHECK_SECONDS):
                supervisor.restart_if_broken()
                if (current := (self._repository.root / "current").resolve()) != seen:
                    seen = current
                    self._update()
            log.info("finishing the requests in flight")
            self._drain()

    def _announce(self) -> None:
        ports = ", ".join(f"{name} {host}:{port}" for name, (host, port) in self._listeners.items())
        log.info("serving %s: %s", self._supervisor.version.summary, ports)

    def _update(self) -> None:
        old = self._supervisor.version
        try:
            new = Version.at(self._repository.root / "current")
            new.verify()
        except EngineError as error:
            log.error("still serving version %d: %s", old.model.version, error)
            return
        if new.path == old.path:
            return
        try:
            if can_share_a_server(old, new):
                self._switch(old, new)
            else:
                log.warning("the new version needs other Triton configs: restarting Triton")
                self._drain()
                self._supervisor.start(new)
        except EngineError as error:
            log.error("cannot serve version %d: %s", new.model.version, error)
            self._supervisor.start(old)
        self._announce()

    def _switch(self, old: Version, new: Version) -> None:
        """Load the new steps beside the old ones, swap the public models, unload the old steps."""
        stage = self._supervisor.process.stage
        for name in steps_of(new):
            stage.offer(name, [new, old] if name in steps_of(old) else [new])
        self._wait_until_ready(new, steps_of(new))
        for name in PUBLIC_MODELS:
            stage.offer(name, [new])
        self._wait_until_ready(new, list(PUBLIC_MODELS))
        for name in steps_of(old):
            if name in steps_of(new):
                stage.offer(name, [new])
            else:
                stage.withdraw(name)
        self._supervisor.wait_for(lambda: self._only_runs(new), load_seconds(old))
        stage.forget(old)
        self._supervisor.watch(new)

    def _wait_until_ready(self, version: Version, names: list[str]) -> None:
        self._supervisor.wait_for(
            lambda: all(self._is_ready(name, version) for name in names), load_seconds(version)
        )

    def _is_ready(self, name: str, version: Version) -> bool:
        path = f"/v2/models/{name}/versions/{version.model.version}/ready"
        return fetch(self._scratch / "http", path) is not None

    def _only_runs(self, version: Version) -> bool:
        adapter = f"/{version.model.version}/model.py"
        return all(adapter in command(each) for each in self._supervisor.process.backends())

    def _drain(self) -> None:
        """On SIGTERM, Triton fails ensemble requests between steps. Unloading waits for them."""
        process = self._supervisor.process
        backends = process.backends()
        if not self._supervisor.fault():
            for name in (*PUBLIC_MODELS, *steps_of(self._supervisor.version)):
                process.stage.withdraw(name)
            with suppress(EngineError):
                self._supervisor.wait_for(lambda: not any(map(is_alive, backends)), _DRAIN_SECONDS)
        process.stop(grace=1)
