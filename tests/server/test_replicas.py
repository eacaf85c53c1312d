"""Two real servers on loopback, behind one name."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from covidnets import Client
from tests.models import picture
from tests.servers import Server, amend, rows, wait_until

NAME = "replicas.test"
# Holds one request, and with it the server's drain, until a file appears.
HOLDING = """
    import os, time

    class TritonPythonModel(TritonPythonModel):
        def answer(self, request):
            if request.inputs()[0].as_numpy()[0, 0] == b"hold":
                open({0!r} + ".held", "w").close()
                while not os.path.exists({0!r}):
                    self.jobs.begin_next()
                    time.sleep(0.05)
            return super().answer(request)
"""


@pytest.fixture
def hosts(monkeypatch):
    """What the name resolves to."""
    listed, resolve = [], socket.getaddrinfo

    def with_the_name(host, *arguments, **options):
        return [
            found
            for each in (listed if host == NAME else [host])
            for found in resolve(each, *arguments, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", with_the_name)
    return listed


def answered(server):
    return server.grpc.get_inference_statistics("covidnets").model_stats[0].inference_count


def classifies(client, count=1):
    return client.predict([picture(seed % 8) for seed in range(count)]).count("ok") == count


def test_a_running_client_finds_a_new_replica_and_leaves_a_draining_one(
    server, repository, hosts, tmp_path
):
    release = tmp_path / "release"
    amend(repository, "preprocess", HOLDING.format(str(release)))
    port = server.grpc_port
    hosts.append("127.0.0.2")
    with (
        Server(repository, ports=server.ports, host="127.0.0.2") as old,
        Client(f"{NAME}:{port}") as client,
        # This one leaves the name to gRPC, whose one channel takes turns between the servers.
        Client([f"ipv4:127.0.0.2:{port},127.0.0.1:{port}"]) as taking_turns,
        ThreadPoolExecutor() as pool,
    ):
        assert classifies(client)
        before = answered(server)
        hosts.append("127.0.0.1")
        wait_until(lambda: classifies(client, 24) and answered(server) > before)
        assert classifies(taking_turns)

        held = pool.submit(old.infer, "covidnets", IMAGE=rows([b"hold", picture(0)]))
        try:
            wait_until(release.with_suffix(".held").exists)
            old.process.terminate()
            wait_until(lambda: not old.ready())
            assert all(classifies(client) for _ in range(20))
            assert all(classifies(taking_turns) for _ in range(2))
            assert old.process.poll() is None, "it must still have been draining"
        finally:
            release.touch()
        assert held.result().as_numpy("STATUS")[1, 0] == b"ok"
