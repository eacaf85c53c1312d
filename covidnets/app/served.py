"""A server of the model that is to be judged."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from covidnets.app.client import Client
from covidnets.errors import CovidNetsError, DataError
from covidnets.extras import require_server
from covidnets.files import sha256_of
from covidnets.protocol import ModelInfo


@contextmanager
def served(
    checkpoints: Sequence[Path], url: str | None, repository: Path | None = None
) -> Iterator[tuple[Client, ModelInfo, Path | None]]:
    """A client, its model and its repository. Checkpoints are exported to a temporary one."""
    with ExitStack() as stack:
        if checkpoints and not url:
            require_server()
            from covidnets.export.publish import export
            from covidnets.repository import Repository

            repository = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            export(Repository(repository), checkpoints)
        client = stack.enter_context(Client(url, repository=repository))
        if not (model := client.served_model()):
            raise CovidNetsError("the server does not say which model it runs")
        weights = {member.weights_sha256 for member in model.members}
        if url and checkpoints and weights != set(map(sha256_of, checkpoints)):
            raise DataError(
                "the server runs other weights, whose training slices are unknown: name them"
            )
        yield client, model, repository
