"""Where the server listens, and Triton's options for that, with safe defaults."""

import ipaddress
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

from covidnets.errors import UsageError

LOOPBACK = "127.0.0.1"
MAX_HTTP_BYTES = 256 << 20
# A gRPC client looks a name up again, and so finds new replicas, only when a connection ends.
# Triton lets the calls in flight finish.
_CONNECTION_AGE_MS = 60_000
_CLOSED_APIS = "model-repository,shared-memory,logging,trace"


@dataclass(frozen=True)
class ServerTls:
    certificate: Path
    key: Path
    # With it, clients must show a certificate that it signed.
    client_ca: Path | None = None

    def check(self) -> None:
        import ssl

        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.client_ca)
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise UsageError(
                f"the TLS files are not a PEM certificate and its key: {error}"
            ) from error


@dataclass(frozen=True)
class Endpoints:
    host: str = LOOPBACK
    grpc_port: int = 8001
    http_port: int = 8000
    metrics_port: int = 8002
    metrics_host: str | None = None
    tls: ServerTls | None = None

    @property
    def listeners(self) -> dict[str, tuple[str, int]]:
        # Triton's HTTP ports cannot do TLS, so with TLS they stay on this machine.
        plain = LOOPBACK if self.tls else self.host
        return {
            "grpc": (_resolved(self.host), self.grpc_port),
            "http": (_resolved(plain), self.http_port),
            "metrics": (_resolved(self.metrics_host or plain), self.metrics_port),
        }

    @property
    def faces_a_network(self) -> bool:
        return not all(
            ipaddress.ip_address(host).is_loopback for host, _ in self.listeners.values()
        )

    def check(self) -> None:
        if self.tls:
            self.tls.check()
        if len({self.grpc_port, self.http_port, self.metrics_port}) < 3:
            raise UsageError("the gRPC, HTTP and metrics ports must differ")
        for name, (host, port) in self.listeners.items():
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                socket.create_server((host, port), family=family).close()
            except (OSError, OverflowError) as error:
                raise UsageError(
                    f"cannot listen on {host}:{port}: choose another --{name}-port"
                ) from error

    def http_routes(self, scratch: Path) -> dict[tuple[str, int], Path]:
        """Triton's HTTP is on private sockets, behind the gateway."""
        return {self.listeners[name]: scratch / name for name in ("http", "metrics")}

    def options(self, scratch: Path) -> list[str]:
        host, port = self.listeners["grpc"]
        options = [
            f"--grpc-address={f'[{host}]' if ':' in host else host}",
            f"--grpc-port={port}",
            f"--grpc-max-connection-age={_CONNECTION_AGE_MS}",
            *(f"--{path.name}-address=unix:{path}" for path in self.http_routes(scratch).values()),
        ]
        # Plain HTTP would be a way around TLS, so it then answers only health checks.
        closed = f"{_CLOSED_APIS},inference" if self.tls else _CLOSED_APIS
        options.append(f"--http-restricted-api={_locked(closed)}")
        options.append(f"--grpc-restricted-protocol={_locked(_CLOSED_APIS)}")
        if self.tls:
            options += [
                "--grpc-use-ssl=true",
                f"--grpc-server-cert={self.tls.certificate}",
                f"--grpc-server-key={self.tls.key}",
            ]
            if self.tls.client_ca:
                options += ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={self.tls.client_ca}"]
        return options


def private_options(socket_path: Path) -> list[str]:
    """gRPC on a Unix socket in a private folder, which other users of the machine cannot reach."""
    address, _, port = str(socket_path).rpartition(":")
    return [
        f"--grpc-address=unix:{address}",
        f"--grpc-port={port}",
        "--allow-http=false",
        "--allow-gpu-metrics=false",
        f"--metrics-address=unix:{socket_path.with_name('metrics')}",
    ]


def _locked(apis: str) -> str:
    # No header can hold a line break, so even a user who reads this from `ps` cannot send it.
    return f"{apis}:locked={secrets.token_hex(16)}\n."


def _resolved(host: str) -> str:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot resolve the host {host!r}") from error
    return str(min(addresses)[4][0])
