"""The two calls that the client makes: one for slices, one for a study."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
from tritonclient.grpc import service_pb2

from covidnets.client.results import SliceResult
from covidnets.client.transport import Replica, Transport
from covidnets.errors import CovidNetsError, RefusedError, SkippedError
from covidnets.protocol import (
    REFUSAL_AS_ROW,
    SLICE_MODEL,
    STUDY_MODEL,
    UNKNOWN_MODEL,
    ModelInfo,
    SliceRecord,
    Verdict,
)
from covidnets.scans.sources import Source

# One address may hide replicas of two models, so one miss does not mean that a model is gone.
MISSES = 24
_SLICE_OUTPUTS = "RECORD", "MODEL", "ACTIVATION_MAPS", "OPACITY_MAP"


@dataclass(frozen=True, slots=True)
class Answer:
    result: SliceResult
    model: ModelInfo | None = None
    replica: Replica | None = None
    # False if the fault may lie with the server, so that another run should ask again.
    final: bool = True


def ask_slices(
    transport: Transport, files: Sequence[tuple[Source, bytes]], prefer: Replica | None
) -> list[Answer]:
    request = _request(SLICE_MODEL, "IMAGE", [data for _, data in files], _SLICE_OUTPUTS)
    request.inputs[0].shape[:] = len(files), 1
    request.parameters[REFUSAL_AS_ROW].bool_param = True
    try:
        reply, replica = transport.infer(request, prefer)
    except RefusedError as refusal:
        if "unexpected inference output" in str(refusal):
            raise CovidNetsError(
                f"the server runs an older covidnets than this client: upgrade it ({refusal})"
            ) from None
        if len(files) == 1:
            return [refused(files[0][0], refusal, final=False)]
        # A file that brings the server down must cost only itself.
        return [ask_slices(transport, [file], prefer)[0] for file in files]

    model = _model_info(reply.as_numpy("MODEL")[0, 0])
    rows = zip(
        files, *map(reply.as_numpy, ("RECORD", "ACTIVATION_MAPS", "OPACITY_MAP")), strict=True
    )
    answers = []
    for (source, _), (text,), maps, opacity in rows:
        record = msgspec.json.decode(text, type=SliceRecord)
        if record.status == "error" and record.position is None:
            record.position = source.header.position
        result = SliceResult(
            source,
            record,
            maps if record.status == "ok" else None,
            None if record.opacity_percent is None else opacity,
        )
        answers.append(Answer(result, model, replica))
    return answers


def ask_study(
    transport: Transport, records: Sequence[SliceRecord], prefer: Replica | None
) -> Verdict:
    # The client has decided that they belong together, whatever their UIDs.
    texts = [
        msgspec.json.encode(msgspec.structs.replace(record, study=None, series=None))
        for record in records
    ]
    request = _request(STUDY_MODEL, "RECORDS", texts, ["VERDICT"])
    for misses in itertools.count(1):
        try:
            reply, _ = transport.infer(request, prefer)
            break
        except RefusedError as refusal:
            if UNKNOWN_MODEL not in str(refusal) or misses == MISSES:
                raise CovidNetsError(f"a study got no verdict: {refusal}") from refusal
    return msgspec.json.decode(reply.as_numpy("VERDICT").item(), type=Verdict)


def refused(source: Source, refusal: CovidNetsError, final: bool = True) -> Answer:
    if isinstance(refusal, SkippedError):
        record = SliceRecord("skipped", model="", reason=str(refusal))
    else:
        record = SliceRecord("error", "", str(refusal), position=source.header.position)
    return Answer(SliceResult(source, record), final=final)


def _request(model: str, name: str, values: list[bytes], outputs: Sequence[str]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    tensor = request.inputs.add(name=name, datatype="BYTES", shape=[1, len(values)])
    tensor.contents.bytes_contents.extend(values)
    for output in outputs:
        request.outputs.add(name=output)
    return request


@lru_cache(16)
def _model_info(text: bytes) -> ModelInfo:
    """One copy, however many slices name it."""
    return msgspec.json.decode(text, type=ModelInfo)
