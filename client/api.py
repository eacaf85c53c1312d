"""The client of a running server."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Self

from covidnets.client.calls import Answer, ask_slices, refused
from covidnets.client.cohort import Batch, Cohort
from covidnets.client.judge import Judge
from covidnets.client.results import (
    ExamResult,
    InterruptedPredictionError,
    Prediction,
    SliceResult,
)
from covidnets.client.slices import KEEP_CHANGING, RESENDS, SliceSender, agree, last_served
from covidnets.client.transport import Tls, Transport
from covidnets.errors import CovidNetsError, UsageError
from covidnets.protocol import ModelInfo
from covidnets.scans.sources import Input, Source, sources_of

CONCURRENCY = 64
Progress = Callable[[], object]


class RemoteClient:
    """All of `covidnets.Client` but its private server."""

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        tls: Tls | None = None,
        timeout: float | None = None,
        concurrency: int = CONCURRENCY,
    ) -> None:
        if (timeout is not None and timeout <= 0) or not 0 < concurrency <= 1024:
            raise UsageError("the timeout must be positive, and concurrency from 1 to 1024")
        urls = url.replace(",", " ").split() if isinstance(url, str) else url
        if not urls:
            raise UsageError("the server's URL is empty")
        self._transport = Transport(urls, tls, timeout)
        self._sender = SliceSender(self._transport, concurrency)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()
        self._sender.pool.shutdown()

    def predict(
        self, inputs: "Input | Iterable[Input]", *, study_per_folder: bool = False
    ) -> Prediction:
        """Classify paths, bytes, binary files, pydicom datasets and volumes, with one model."""
        return self.classify(sources_of(inputs), study_per_folder=study_per_folder)

    def exams(
        self, inputs: "Input | Iterable[Input]", *, study_per_folder: bool = True
    ) -> Generator[ExamResult, None, None]:
        """Yield each exam as it finishes, and keep none. Closing the generator stops the work."""
        with (
            closing(Cohort(sources_of(inputs), study_per_folder)) as cohort,
            closing(self.stream(batch for batch in cohort if batch.has_exams)) as finished,
        ):
            for _, prediction in finished:
                yield from prediction.exams

    def classify(
        self,
        sources: Iterable[Source],
        *,
        study_per_folder: bool = False,
        progress: Progress = lambda: None,
    ) -> Prediction:
        """Like `predict`, for listed sources, calling `progress` after each."""
        with closing(Cohort(sources, study_per_folder, in_memory=True)) as cohort:
            batches = list(cohort)
        parts: dict[str, Prediction] = {}
        model = None

        def is_current(batch: Batch) -> bool:
            return batch.key in parts and agree(parts[batch.key].model, model)

        try:
            # If the model is updated meanwhile, what the old one answered is sent again.
            for _ in range(RESENDS):
                if not (stale := [batch for batch in batches if not is_current(batch)]):
                    return Prediction.joined(list(parts.values()))
                for batch, part in self.stream(stale, model, progress):
                    parts[batch.key], model = part, part.model or model
                progress = lambda: None  # noqa: E731
            raise CovidNetsError(KEEP_CHANGING)
        except CovidNetsError as error:
            if model is None:
                raise
            partial = [
                parts[batch.key] if is_current(batch) else _unfinished(batch.sources(), [], error)
                for batch in batches
            ]
            raise InterruptedPredictionError(error, Prediction.joined(partial)) from error

    def stream(
        self,
        batches: Iterable[Batch],
        model: ModelInfo | None = None,
        progress: Progress = lambda: None,
    ) -> Generator[tuple[Batch, Prediction], None, None]:
        """Yield each batch as it finishes, while the next is already on its way.

        One model answers a batch: `model`, or that of the batch before, as long as it is served.
        Before an error is raised, what was answered and what was not come as unfinished batches.
        """
        unopened = ((batch, batch.sources()) for batch in batches)
        opened: deque[tuple[Batch, Sequence[Source]]] = deque()

        def sources() -> Iterator[Source]:
            for pair in unopened:
                opened.append(pair)
                yield from pair[1]

        judge = Judge(self._transport)
        answers: list[Answer] = []
        try:
            with closing(self._sender.answers(sources())) as answered:
                for answer in answered:
                    answers.append(answer)
                    progress()
                    batch = opened[0][0]
                    if len(answers) < batch.size:
                        continue
                    served = self._sender.settle(answers, model) or answer
                    results = [each.result for each in answers]
                    part = judge(
                        results, served.model, served.replica, batch.per_folder, batch.lost
                    )
                    if not all(each.final for each in answers):
                        batch = replace(batch, fingerprint="")
                    opened.popleft()
                    answers, model = [], served.model or model
                    yield batch, part
        except CovidNetsError as error:
            if model or last_served(answers):
                for batch, unanswered in chain(opened, unopened):
                    yield replace(batch, fingerprint=""), _unfinished(unanswered, answers, error)
                    answers = []
            raise

    def judge(
        self, results: Sequence[SliceResult], model: ModelInfo | None, per_folder: bool = False
    ) -> list[ExamResult]:
        """The exams among slices that `model` has answered. It reads no source."""
        return Judge(self._transport)(results, model, per_folder=per_folder).exams

    def served_model(self) -> ModelInfo | None:
        """The model that answers now. It names itself even when it refuses a file."""
        return ask_slices(self._transport, [(Source("", "", bytes), b"")], None)[0].model


def _unfinished(
    sources: Sequence[Source], answers: Sequence[Answer], error: CovidNetsError
) -> Prediction:
    model = newest.model if (newest := last_served(answers)) else None
    kept = {row: each for row, each in enumerate(answers) if agree(each.model, model)}
    results = [(kept.get(row) or refused(each, error)).result for row, each in enumerate(sources)]
    return Prediction(results, [], model)
