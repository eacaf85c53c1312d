"""`covidnets serve`."""

from argparse import Namespace
from pathlib import Path

from covidnets.commands import Commands, add_repository, command, positive
from covidnets.errors import UsageError
from covidnets.extras import require_server


def add_commands(commands: Commands) -> None:
    parser = command(commands, serve)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: 127.0.0.1)")
    for name, port in (("grpc", 8001), ("http", 8000), ("metrics", 8002)):
        add(f"--{name}-port", type=positive, default=port, metavar="PORT", help=f"default: {port}")
    add("--metrics-host", metavar="HOST", help="default: --host, or loopback with TLS")
    add_repository(parser)
    add = parser.add_argument_group(
        "TLS for gRPC; HTTP then only answers local health checks"
    ).add_argument
    add("--tls-cert", type=Path, metavar="PEM", help="the server's certificate")
    add("--tls-key", type=Path, metavar="PEM", help="its key")
    add("--tls-client-ca", type=Path, metavar="PEM", help="admit only clients that it signed")


def serve(options: Namespace) -> None:
    """run Triton on gRPC and HTTP until stopped"""
    require_server()
    from covidnets.app.first_use import version_to_serve
    from covidnets.repository import Repository
    from covidnets.server.endpoints import Endpoints, ServerTls
    from covidnets.server.service import Service

    files = options.tls_cert, options.tls_key, options.tls_client_ca
    if any(files) and not all(files[:2]):
        raise UsageError("TLS needs both --tls-cert and --tls-key")
    ports = options.grpc_port, options.http_port, options.metrics_port
    tls = ServerTls(*files) if any(files) else None
    repository = Repository(options.repository)
    service = Service(repository, Endpoints(options.host, *ports, options.metrics_host, tls))
    service.run(version_to_serve(repository))
