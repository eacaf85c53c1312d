"""The public client, which starts a private server when it is given no URL."""

from collections.abc import Sequence
from contextlib import ExitStack
from os import PathLike

from covidnets.client.api import CONCURRENCY, RemoteClient
from covidnets.client.transport import Tls
from covidnets.errors import UsageError
from covidnets.extras import require_server


class Client(RemoteClient):
    """Classifies scans on the servers at `url`, or without one on a private server of its own.

    `timeout` bounds each request, and the wait for a server that is away. By default it is
    60 s, but 3 s for a server that has never answered. `concurrency` counts slices in flight.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        tls: Tls | None = None,
        timeout: float | None = None,
        concurrency: int = CONCURRENCY,
        repository: str | PathLike[str] | None = None,
    ) -> None:
        if (tls and url is None) or (repository and url is not None):
            raise UsageError("TLS is for a server given by URL, and a repository for a private one")
        with ExitStack() as stack:
            if url is None:
                require_server()
                from covidnets.app.private_server import private_server

                url = stack.enter_context(private_server(repository))
            super().__init__(url, tls=tls, timeout=timeout, concurrency=concurrency)
            self._server = stack.pop_all()

    def close(self) -> None:
        with self._server:
            super().close()
