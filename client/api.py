"""The Python client."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec
from tritonclient.grpc import service_pb2

from covidnets.client.results import (
    InterruptedPredictionError,
    Prediction,
    SliceResult,
    StudyResult,
)
from covidnets.client.studies import Group, group_studies, in_study_order
from covidnets.client.transport import Replica, Tls, Transport
from covidnets.errors import (
    CovidNetsError,
    RefusedError,
    SkippedError,
    UsageError,
)
from covidnets.extras import require
from covidnets.protocol import (
    REFUSAL_AS_ROW,
    SLICE_MODEL,
    STUDY_MODEL,
    UNKNOWN_MODEL,
    ModelInfo,
    SliceRecord,
    Verdict,
)
from covidnets.scans.sources import Source, find_sources, sources_in

Input = str | PathLike[str] | bytes
_BYTES_IN_FLIGHT = 64 << 20
_RESENDS = 100
_MISSES = 24


@dataclass(frozen=True, slots=True)
class _Answer:
    result: SliceResult
    model: ModelInfo | None = None
    replica: Replica | None = None


class Client:
    """Classifies scans on the servers at `url`, or without one on a private server of its own.

    `timeout` bounds each request, and the wait for a server that is away. By default it is
    60 s, but 3 s for a server that has never answered.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        tls: Tls | None = None,
        timeout: float | None = None,
        concurrency: int = 16,
        repository: str | PathLike[str] | None = None,
    ) -> None:
        if (timeout is not None and timeout <= 0) or not 0 < concurrency <= 1024:
            raise UsageError("the timeout must be positive, and concurrency from 1 to 1024")
        if (tls and url is None) or (repository and url is not None):
            raise UsageError("TLS is for a server given by URL, and a repository for a private one")
        self._concurrency = concurrency
        with ExitStack() as stack:
            if url is None:
                require("server")
                from covidnets.app.private_server import private_server

                url = stack.enter_context(private_server(repository))
            urls = url.replace(",", " ").split() if isinstance(url, str) else url
            if not urls:
                raise UsageError("the server's URL is empty")
            self._pool = stack.enter_context(ThreadPoolExecutor(concurrency))
            self._transport = Transport(urls, tls, timeout)
            stack.callback(self._transport.close)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def predict(
        self, inputs: Input | Iterable[Input], *, study_per_folder: bool = False
    ) -> Prediction:
        """Classify files, folders and archives, or encoded files held as bytes."""
        return self.classify(list_sources(inputs), study_per_folder=study_per_folder)

    def classify(
        self,
        sources: Sequence[Source],
        *,
        study_per_folder: bool = False,
        progress: Callable[[], object] = lambda: None,
    ) -> Prediction:
        """Like `predict`, for listed sources, calling `progress` after each."""
        answers: list[_Answer] = []
        try:
            for answer in self._pipeline(sources):
                answers.append(answer)
                progress()
            model, replica = self._settle_on_one_model(answers)
        except CovidNetsError as error:
            if not (newest := _last_served(answers)):
                raise
            answers += [_refused(source, error) for source in sources[len(answers) :]]
            partial = Prediction([answer.result for answer in answers], [], newest.model)
            raise InterruptedPredictionError(error, partial) from error

        results = [answer.result for answer in answers]
        groups = group_studies(results, study_per_folder)
        verdicts = [
            self._pool.submit(self._decide, group, replica)
            for group in groups
            if any(result.status == "ok" for result in group.slices)
        ]
        studies, failure = [], None
        for verdict in verdicts:
            try:
                studies.append(verdict.result())
            except CovidNetsError as error:
                failure = error
        prediction = Prediction(in_study_order(results, groups), studies, model)
        if failure:
            raise InterruptedPredictionError(failure, prediction) from failure
        return prediction

    def _pipeline(
        self, sources: Iterable[Source], prefer: Replica | None = None
    ) -> Iterator[_Answer]:
        """Read ahead while requests are out, and yield one answer per source, in order."""
        pending: deque[tuple[Future[_Answer], int]] = deque()
        try:
            for source in sources:
                try:
                    data = source.read()
                    pending.append((self._pool.submit(self._ask, source, data, prefer), len(data)))
                except RefusedError as refusal:
                    pending.append((self._pool.submit(_refused, source, refusal), 0))
                # Twice the workers, so that one slow answer does not leave the others idle.
                while (
                    len(pending) >= 2 * self._concurrency
                    or sum(size for _, size in pending) > _BYTES_IN_FLIGHT
                ):
                    yield pending.popleft()[0].result()
            while pending:
                yield pending.popleft()[0].result()
        finally:
            for future, _ in pending:
                future.cancel()

    def _ask(self, source: Source, data: bytes, prefer: Replica | None) -> _Answer:
        request = _request(SLICE_MODEL, "IMAGE", [data], ["RECORD", "MODEL", "ACTIVATION_MAPS"])
        request.parameters[REFUSAL_AS_ROW].bool_param = True
        try:
            reply, replica = self._transport.infer(request, prefer)
        except RefusedError as refusal:
            return _refused(source, refusal)
        record = msgspec.json.decode(reply.as_numpy("RECORD").item(), type=SliceRecord)
        model = _model_info(reply.as_numpy("MODEL").item())
        maps = reply.as_numpy("ACTIVATION_MAPS")[0] if record.status == "ok" else None
        return _Answer(SliceResult(source, record, maps), model, replica)

    def _settle_on_one_model(
        self, answers: list[_Answer]
    ) -> tuple[ModelInfo | None, Replica | None]:
        """If the model was updated meanwhile, ask again for the slices that the old one read."""
        newest, fruitless = _last_served(answers), 0
        for _ in range(_RESENDS):
            if newest is None:
                return None, None
            wanted = newest.result.record.model
            stale = [
                row for row, each in enumerate(answers) if each.model and each.model.id != wanted
            ]
            if not stale:
                return newest.model, newest.replica
            again = list(
                self._pipeline([answers[row].result.source for row in stale], newest.replica)
            )
            for row, answer in zip(stale, again, strict=True):
                answers[row] = answer
            # One address may hide replicas of both models, so one miss does not mean it is gone.
            found = any(answer.result.record.model == wanted for answer in again)
            fruitless = 0 if found else fruitless + len(again)
            if fruitless >= _MISSES:
                newest, fruitless = _last_served(again) or newest, 0
        raise CovidNetsError(
            "the servers keep answering with different models: finish their update"
        )

    def _decide(self, group: Group, prefer: Replica | None) -> StudyResult:
        sent = list(dict.fromkeys([*group.slices, *group.unreadable]))
        records = [msgspec.json.encode(result.record) for result in sent]
        request = _request(STUDY_MODEL, "RECORDS", records, ["VERDICT"])
        for misses in itertools.count(1):
            try:
                reply, _ = self._transport.infer(request, prefer)
                break
            except RefusedError as refusal:
                if UNKNOWN_MODEL not in str(refusal) or misses == _MISSES:
                    raise CovidNetsError(f"a study got no verdict: {refusal}") from refusal
        verdict = msgspec.json.decode(reply.as_numpy("VERDICT").item(), type=Verdict)
        key_slices = tuple(sent[index] for index in verdict.key_slices)
        return StudyResult(
            id=group.id,
            path=key_slices[0].source.volume or key_slices[0].source.folder,
            label=verdict.label,
            probabilities=verdict.probabilities,
            uncertain_because=verdict.uncertain_because,
            calibrated=verdict.calibrated,
            unreadable_files=len(group.unreadable),
            key_slices=key_slices,
            slices=tuple(group.slices),
        )


def list_sources(inputs: Input | Iterable[Input]) -> list[Source]:
    """The slices in the inputs: those of paths first, then those of bytes."""
    items = [inputs] if isinstance(inputs, str | PathLike | bytes) else list(inputs)
    sources = list(find_sources([Path(item) for item in items if not isinstance(item, bytes)]))
    for index, item in enumerate(items):
        if isinstance(item, bytes):
            sources += sources_in(f"<bytes {index}>", item)
    return sources


@lru_cache(16)
def _model_info(text: bytes) -> ModelInfo:
    """One copy, however many slices name it."""
    return msgspec.json.decode(text, type=ModelInfo)


def _request(model: str, name: str, values: list[bytes], outputs: list[str]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    tensor = request.inputs.add(name=name, datatype="BYTES", shape=[1, len(values)])
    tensor.contents.bytes_contents.extend(values)
    for output in outputs:
        request.outputs.add(name=output)
    return request


def _refused(source: Source, refusal: CovidNetsError) -> _Answer:
    skipped = isinstance(refusal, SkippedError)
    record = SliceRecord("skipped" if skipped else "error", model="", reason=str(refusal))
    return _Answer(SliceResult(source, record))


def _last_served(answers: list[_Answer]) -> _Answer | None:
    return next((answer for answer in reversed(answers) if answer.model), None)
