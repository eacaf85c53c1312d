"""A Triton of one's own, for the length of a call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from threading import Thread

from covidnets.app.first_use import version_to_serve
from covidnets.errors import EngineError
from covidnets.repository import Repository
from covidnets.server.binary import find_triton
from covidnets.server.endpoints import private_options
from covidnets.server.scratch import scratch_path
from covidnets.server.supervisor import CHECK_SECONDS, Supervisor


@contextmanager
def private_server(root: str | PathLike[str] | None) -> Iterator[str]:
    """Serve the repository's current version, and give the gRPC address."""
    triton = find_triton()
    version = version_to_serve(Repository(Path(root) if root else None))
    scratch = scratch_path()
    address = scratch / "grpc:1"
    with ExitStack() as stack:
        supervisor = Supervisor(triton, private_options(address), [address], scratch)
        stack.callback(supervisor.close)
        supervisor.start(version)
        keeper = Thread(target=_keep_up, args=[supervisor], daemon=True)
        keeper.start()
        stack.callback(keeper.join)
        stack.callback(supervisor.stopping.set)
        yield f"unix:{address}"


def _keep_up(supervisor: Supervisor) -> None:
    # If Triton cannot start again, the client finds it unreachable and says so.
    with suppress(EngineError):
        while not supervisor.stopping.wait(CHECK_SECONDS):
            supervisor.restart_if_broken()
