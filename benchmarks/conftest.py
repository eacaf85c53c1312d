import pytest

from tests.servers import Server, run


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The shipped weights, on the engine that this machine gets by default."""
    root = tmp_path_factory.mktemp("repository")
    result = run("export", "--repository", root)
    assert result.returncode == 0, result.stderr
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository) as running:
        yield running
