"""The other DICOM nodes, as the command line names them: allowed callers, and the PACS."""

import io
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from pydicom import dcmread, uid
from pynetdicom import AE
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from covidnets.errors import CovidNetsError, UsageError

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10


class PacsAwayError(CovidNetsError):
    """No result would get through now, whichever exam's it is."""


def ae_title(text: str) -> str:
    title = text.strip(" ")
    if not (0 < len(title) <= 16 and title.isascii() and title.isprintable()) or "\\" in title:
        raise UsageError(f"{text!r} is no AE title: 1 to 16 ASCII characters, without a backslash")
    return title


def addresses_of(host: str) -> list[IPv4Address | IPv6Address]:
    """Empty if the name is unknown just now."""
    try:
        found = [ip_address(each[4][0]) for each in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return []
    return [getattr(each, "ipv4_mapped", None) or each for each in found]


@dataclass(frozen=True)
class Caller:
    title: str
    # A name, an address or a network. Empty for anywhere.
    host: str

    @classmethod
    def parse(cls, text: str) -> "Caller":
        title, at, host = text.partition("@")
        host = host.strip("[] ")
        try:
            if "/" in host or ":" in host or (at and not host):
                ip_network(host, strict=False)
        except ValueError:
            raise UsageError(f"{text!r} is not AE, AE@HOST or AE@NETWORK/BITS") from None
        return cls(ae_title(title), host)

    def matches(self, title: str, address: str) -> bool:
        if title != self.title or not self.host:
            return title == self.title
        caller = addresses_of(address)
        if "/" in self.host:
            return any(each in ip_network(self.host, strict=False) for each in caller)
        # Looked up each time, since a container keeps its name but not its address.
        return not set(caller).isdisjoint(addresses_of(self.host))


@dataclass(frozen=True)
class Pacs:
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Pacs":
        title, _, address = text.rpartition("@")
        host, _, port = address.rpartition(":")
        if not (title and host and port.isdecimal() and 0 < int(port) < 1 << 16):
            raise UsageError(f"{text!r} is not AE@HOST:PORT")
        return cls(ae_title(title), host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"

    @contextmanager
    def association(self, own_title: str) -> Iterator[Callable[[bytes], None]]:
        """Give a function that stores one file, or raises CovidNetsError."""

        def store(content: bytes) -> None:
            dataset = dcmread(io.BytesIO(content))
            # The report and the overlays each carry the verdict, so either will do.
            if dataset.SOPClassUID in unwanted:
                return
            try:
                status = association.send_c_store(dataset).get("Status")
            except RuntimeError:  # The association has ended.
                status = None
            if status is None:
                raise CovidNetsError(f"{self} broke off the association")
            if code_to_category(status) not in (STATUS_SUCCESS, STATUS_WARNING):
                raise CovidNetsError(f"{self} refused a result with status 0x{status:04X}")

        entity = AE(own_title)
        entity.connection_timeout = _CONNECT_SECONDS
        for kind in (uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage):
            syntaxes = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
            entity.add_requested_context(kind, [*syntaxes])
        try:
            association = entity.associate(self.host, self.port, ae_title=self.title)
        except (OSError, UnicodeError) as error:
            raise PacsAwayError(f"cannot reach {self}: {error}") from error
        try:
            if association.is_rejected:
                raise PacsAwayError(f"{self} rejects calls from {own_title}")
            unwanted = [
                uid.UID(str(each.abstract_syntax)) for each in association.rejected_contexts
            ]
            for kind in unwanted:
                log.warning("%s does not accept %s", self, kind.name)
            if not association.is_established:
                raise PacsAwayError(f"cannot reach {self}")
            yield store
        finally:
            association.release()
