"""Finding and leaving replicas: real servers on loopback, behind one name."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from tritonclient.grpc import InferenceServerClient

from covidnets import Client
from covidnets.client.replicas import Replica
from covidnets.repository import Repository
from covidnets.server import endpoints
from covidnets.server.binary import find_triton
from covidnets.server.scratch import scratch_path
from covidnets.server.supervisor import Supervisor
from tests.models import picture
from tests.servers import (
    INFER,
    ONE_FILE,
    Server,
    free_ports,
    hold,
    http,
    inputs_of,
    rows,
    wait_until,
)

NAME = "replicas.test"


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
    server, repository, hosts, tmp_path, monkeypatch
):
    gate = tmp_path / "gate"
    hold(repository, "preprocess", gate)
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

        gate.touch()
        held = pool.submit(http, old.http_port, INFER, b"junk", ONE_FILE, old.host)
        try:
            wait_until(gate.read_text)
            old.process.terminate()
            wait_until(lambda: not old.ready())
            problems, lose = [], Replica.lose
            monkeypatch.setattr(Replica, "lose", lambda *a: (problems.append(a[1]), lose(*a)))
            assert all(classifies(client) for _ in range(20))
            assert sum("unknown model" in problem for problem in problems) == 1
            assert all(classifies(taking_turns) for _ in range(2))
            assert old.process.poll() is None, "it must still have been draining"
        finally:
            gate.unlink()
        status, body = held.result()
        assert (status, b"in ensemble" in body) == (400, True), "HTTP must be drained too"


def test_connections_end_with_age_and_no_request_fails(exported, monkeypatch):
    monkeypatch.setattr(endpoints, "_CONNECTION_AGE_MS", 300)
    scratch, (port,), seen = scratch_path(), free_ports(1), set()
    options = endpoints.Endpoints(grpc_port=port).options(scratch)

    def keeps_reconnecting():
        connection.infer("covidnets", inputs_of({"IMAGE": rows([picture(0)] * 8)}))
        peers = (each.raddr for each in supervisor.process.server.net_connections("tcp"))
        seen.update(filter(None, peers))
        return len(seen) > 3

    with closing(Supervisor(find_triton(), options, [("127.0.0.1", port)], scratch)) as supervisor:
        supervisor.start(Repository(exported).current())
        with InferenceServerClient(f"127.0.0.1:{port}") as connection:
            wait_until(keeps_reconnecting)
