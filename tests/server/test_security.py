"""Safe defaults, and TLS with real handshakes."""

import socket
from contextlib import nullcontext

import psutil
import pytest
import trustme
from tritonclient.utils import InferenceServerException

from covidnets import Client, Tls
from covidnets.errors import ServerUnreachableError, UsageError
from covidnets.server.binary import Triton, find_triton
from covidnets.server.endpoints import Endpoints, ServerTls
from tests.models import picture
from tests.servers import INFER, ONE_FILE, Server, http, run


def listening(processes):
    connections = [each for process in processes for each in process.net_connections("inet")]
    return {
        (each.laddr.ip.removeprefix("::ffff:"), each.laddr.port)
        for each in connections
        if each.status == "LISTEN"
    }


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pem")
    for name in ("ours", "theirs"):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / f"{name}.ca")
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def test_serve_listens_on_loopback_only(server):
    assert listening(server.processes()) == {("127.0.0.1", port) for port in server.ports}


def test_a_private_server_opens_no_port(exported):
    others = set(psutil.Process().children(recursive=True))
    with Client(repository=exported):
        family = set(psutil.Process().children(recursive=True)) - others
        assert len(family) == 7
        assert not listening(family)


@pytest.mark.parametrize("option", ["--host", "--metrics-host"])
def test_the_bundled_server_refuses_to_face_a_network(exported, option):
    if not find_triton().bundled:
        pytest.skip("a tritonserver is installed")
    result = run("serve", option, "0.0.0.0", "--repository", exported)
    assert result.returncode == 2
    assert "container" in result.stderr


@pytest.mark.parametrize(
    ("version", "safe"), [("2.51.0", False), ("2.59.1", True), ("2.100.0dev\n", True), ("", False)]
)
def test_only_a_known_recent_triton_may_face_a_network(tmp_path, version, safe):
    (tmp_path / "TRITON_VERSION").write_text(version)
    assert Triton(tmp_path / "bin/tritonserver", bundled=False).safe_on_a_network == safe


@pytest.mark.parametrize(("version", "refused"), [("", True), ("2.51.0", True), ("2.67.0", False)])
def test_numpy_2_is_refused_where_triton_would_corrupt_tensors(
    tmp_path, monkeypatch, version, refused
):
    (tmp_path / "TRITON_VERSION").write_text(version)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tritonserver").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr("numpy.__version__", "1.26.4")
    assert find_triton().home == tmp_path
    monkeypatch.setattr("numpy.__version__", "2.1.0")
    with pytest.raises(UsageError, match="numpy<2") if refused else nullcontext():
        find_triton()


def test_a_port_in_use_is_named(exported):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--grpc-port", taken.getsockname()[1], "--repository", exported)
    assert (result.returncode, "another --grpc-port" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "path",
    [
        "repository/index",
        "repository/models/covidnets/unload",
        "systemsharedmemory/unregister",
        "logging",
        "trace/setting",
    ],
)
def test_management_apis_are_closed_over_http(server, path):
    status, body = http(server.http_port, f"/v2/{path}", b"{}")
    assert (status, b"restricted" in body) == (403, True)


@pytest.mark.parametrize(
    "call",
    [
        "get_model_repository_index",
        "get_system_shared_memory_status",
        "get_log_settings",
        "get_trace_settings",
    ],
)
def test_management_apis_are_closed_over_grpc(server, call):
    with pytest.raises(InferenceServerException, match="restricted"):
        getattr(server.grpc, call)()


def test_with_tls_the_plain_ports_stay_on_loopback(pem):
    endpoints = Endpoints("0.0.0.0", tls=ServerTls(pem / "ours.crt", pem / "ours.key"))
    assert "--grpc-address=0.0.0.0" in endpoints.options(pem)
    assert list(endpoints.http_routes(pem)) == [("127.0.0.1", 8000), ("127.0.0.1", 8002)]


def classifies(server, tls):
    with Client(server.url, tls=tls, timeout=1.5) as client:
        try:
            return client.predict(picture(0)).count("ok") == 1
        except ServerUnreachableError:
            return False


def test_tls(exported, pem):
    with Server(exported, "--tls-cert", pem / "ours.crt", "--tls-key", pem / "ours.key") as server:
        assert run("demo", "--url", server.url, "--tls-ca", pem / "ours.ca").returncode == 0
        assert not classifies(server, None)
        assert not classifies(server, Tls(pem / "theirs.ca"))
        assert server.ready()
        assert http(server.http_port, INFER, picture(0), ONE_FILE)[0] == 403


def test_the_certificate_must_bear_the_name_that_the_caller_gave(exported, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    with Server(exported, "--tls-cert", tmp_path / "own", "--tls-key", tmp_path / "own") as server:
        assert not classifies(server, Tls(tmp_path / "ca"))
        server.url = f"localhost:{server.grpc_port}"
        assert classifies(server, Tls(tmp_path / "ca"))


def test_mutual_tls(exported, pem):
    own = ["--tls-cert", pem / "ours.crt", "--tls-key", pem / "ours.key"]
    with Server(exported, *own, "--tls-client-ca", pem / "ours.ca") as server:
        assert run("demo", "--url", server.url, "--tls-ca", pem / "ours.ca", *own).returncode == 0
        assert not classifies(server, Tls(pem / "ours.ca"))
        assert not classifies(server, Tls(pem / "ours.ca", pem / "theirs.crt", pem / "theirs.key"))


def test_a_key_of_another_certificate_is_refused(exported, pem):
    result = run(
        "serve",
        "--tls-cert",
        pem / "ours.crt",
        "--tls-key",
        pem / "theirs.key",
        "--repository",
        exported,
    )
    assert (result.returncode, "TLS files" in result.stderr) == (2, True)
