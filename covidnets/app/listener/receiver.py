"""C-ECHO and C-STORE, into the spool."""

import logging
import math
import socket
import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import pydicom
from pydicom import uid
from pynetdicom import AE, AllStoragePresentationContexts, _config, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from covidnets.app.listener.nodes import Caller
from covidnets.app.listener.spool import Spool
from covidnets.client.identity import is_dicom
from covidnets.errors import CovidNetsError
from covidnets.reports.dicom_output import is_our_result
from covidnets.scans.sources import sources_in

log = logging.getLogger(__name__)

IDLE_SECONDS = 60
_MOST_ASSOCIATIONS = 32
# An object waits in memory until it is whole.
_LARGEST_OBJECT = 2 << 30
_LARGEST_PDU = 1 << 20
# In order of preference, so that a sender with a choice never compresses with loss.
_SYNTAXES = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian),
    *(uid.DeflatedExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLossless),
    *(uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL),
    *(uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K, uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit),
)
_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_PERMANENT, _BY_USER, _UNKNOWN_CALLER, _UNKNOWN_CALLED = 1, 1, 3, 7


class Receiver:
    def __init__(
        self, spool: Spool, address: tuple[str, int], title: str, callers: Sequence[Caller]
    ) -> None:
        # pydicom's warnings would quote the senders' odd UIDs.
        pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
        _config.LOG_HANDLER_LEVEL = "none"
        self._spool, self._title, self._callers = spool, title, callers
        self._last_exams = WeakKeyDictionary[Association, str]()
        self._unstored_bytes = WeakKeyDictionary[Association, float]()
        self._complaints: dict[str, int] = {}
        self._entity = entity = AE(title)
        entity.maximum_associations, entity.maximum_pdu_size = _MOST_ASSOCIATIONS, _LARGEST_PDU
        entity.network_timeout = IDLE_SECONDS
        entity.add_supported_context(Verification)
        for context in AllStoragePresentationContexts:
            entity.add_supported_context(str(context.abstract_syntax), [*_SYNTAXES])
        handlers: list[evt.EventHandlerType] = [
            (evt.EVT_REQUESTED, self._admit),
            (evt.EVT_DATA_RECV, self._meter),
            (evt.EVT_C_STORE, self._store),
        ]
        try:
            server = entity.start_server(address, block=False, evt_handlers=handlers)
        except OSError as error:
            raise CovidNetsError(f"cannot listen on {address[0]}:{address[1]}: {error}") from error
        # Its own backlog of five would make a burst of senders wait for TCP to try again.
        assert server is not None
        assert server.socket is not None
        server.socket.listen(socket.SOMAXCONN)

    def close(self) -> None:
        self._entity.shutdown()

    def expects(self, exam: str) -> bool:
        """Whether a sender is still connected whose last image was of this exam."""
        senders = (each for each in self._entity.active_associations if each.is_established)
        return exam in map(self._last_exams.get, senders)

    def _admit(self, event: evt.Event) -> None:
        peer = event.assoc.requestor
        assert peer.primitive is not None
        calling, called = peer.primitive.calling_ae_title, peer.primitive.called_ae_title
        if self._callers and not any(each.matches(calling, peer.address) for each in self._callers):
            reason, why = _UNKNOWN_CALLER, "it is not named in --allow"
        elif called != self._title:
            reason, why = _UNKNOWN_CALLED, f"it called {called}, not {self._title}"
        else:
            return
        log.warning("rejected %s@%s: %s", calling, peer.address, why)
        event.assoc.acse.send_reject(_PERMANENT, _BY_USER, reason)
        event.assoc.kill()

    def _meter(self, event: evt.Event) -> None:
        received = self._unstored_bytes.get(event.assoc, 0) + len(event.data)
        self._unstored_bytes[event.assoc] = received
        if received > _LARGEST_OBJECT:
            self._unstored_bytes[event.assoc] = math.inf
            self._complain(f"refused an object of over {_LARGEST_OBJECT >> 30} GiB")
            event.assoc.abort()

    def _store(self, event: evt.Event) -> int:
        # The abort comes too late for an object that passed the limit in its last packet.
        if self._unstored_bytes[event.assoc] == math.inf:
            return _OUT_OF_RESOURCES
        self._unstored_bytes[event.assoc] = 0
        content = event.encoded_dataset()
        source = next(sources_in("received.dcm", content))
        if not is_dicom(source):
            self._complain("refused an object whose header is damaged")
            return _CANNOT_UNDERSTAND
        # A PACS that forwards whole studies sends our results back.
        if not is_our_result(source.header):
            try:
                self._last_exams[event.assoc] = self._spool.store(source, content)
            except OSError as error:
                self._complain(f"refused an image: {error.strerror}")
                return _OUT_OF_RESOURCES
        return _SUCCESS

    def _complain(self, message: str) -> None:
        """At most once a minute, since a sender may go on with thousands of images."""
        if self._complaints.get(message) != (minute := int(time.time() // 60)):
            self._complaints[message] = minute
            log.warning(message)
