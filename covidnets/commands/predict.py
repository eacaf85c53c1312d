"""`covidnets predict` and `covidnets demo`."""

import io
import logging
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from covidnets.commands import Commands, add_repository, command, positive
from covidnets.errors import CovidNetsError, UsageError

if TYPE_CHECKING:
    from covidnets.app.client import Client
    from covidnets.app.cohort import Tally
    from covidnets.scans.sources import Source

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 10


def add_commands(commands: Commands) -> None:
    parser = command(commands, predict)
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="pictures, DICOM files, NIfTI volumes, zip archives, or folders of them",
    )
    _add_options(parser)
    _add_options(command(commands, demo))


def _add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=["table", "json", "csv"], default="table", help="default: table")
    add(
        "--output", type=Path, metavar="DIR", help="also write results here; resumes an earlier run"
    )
    add("--dicom", action="store_true", help="with --output, also write DICOM reports and overlays")
    add("--study-per-folder", action="store_true", help="treat each folder's pictures as one study")
    add_client_options(parser)


def add_client_options(parser: ArgumentParser) -> None:
    add_repository(parser)
    add = parser.add_argument_group("a running server").add_argument
    add(
        "--url",
        action="append",
        metavar="HOST:PORT",
        help="its gRPC address; repeat for replicas (default: start a private server)",
    )
    add(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help="per request or outage (default: 60, but 3 for a server that never answers)",
    )
    add(
        "--concurrency",
        type=positive,
        default=64,
        metavar="N",
        help="slices in flight (default: 64)",
    )
    add("--tls", action="store_true", help="use TLS; the next three imply it")
    add("--tls-ca", type=Path, metavar="PEM", help="the authority that signed its certificate")
    add("--tls-cert", type=Path, metavar="PEM", help="your certificate, for mutual TLS")
    add("--tls-key", type=Path, metavar="PEM", help="your key, for mutual TLS")


def predict(options: Namespace) -> int:
    """classify slices and studies"""
    from covidnets.scans.sources import find_sources

    if not any(path.exists() for path in options.paths):
        raise UsageError(f"no such file or folder: {', '.join(map(str, options.paths))}")
    return _classify(find_sources(options.paths), options)


def demo(options: Namespace) -> int:
    """classify a synthetic chest phantom, to check an installation"""
    from PIL import Image

    from covidnets.imaging.phantom import draw_phantom
    from covidnets.scans.sources import sources_in

    log.info("This slice is synthetic: a chest phantom drawn by code. Its label means nothing.")
    buffer = io.BytesIO()
    Image.fromarray(draw_phantom()).save(buffer, "PNG")
    return _classify(sources_in("synthetic-phantom.png", buffer.getvalue()), options)


def _classify(sources: "Iterable[Source]", options: Namespace) -> int:
    from covidnets.app.cohort import Tally, run_into_folder, run_into_ledger
    from covidnets.client.cohort import Cohort
    from covidnets.reports.formats import FORMATS, NOTICE
    from covidnets.reports.ledger import Ledger
    from covidnets.reports.output import ResultsFolder

    if options.dicom and not options.output:
        raise UsageError("--dicom needs --output")
    with ExitStack() as stack:
        folder = options.output and stack.enter_context(
            ResultsFolder(options.output, options.dicom)
        )
        ledger = folder.ledger if folder else stack.enter_context(closing(Ledger()))
        # The results may lie among the inputs.
        inputs = (source for source in sources if not (folder and folder.holds(source)))
        cohort = stack.enter_context(closing(Cohort(_listed(inputs), options.study_per_folder)))
        if not cohort.size:
            raise CovidNetsError("there are no files in the given folders")
        failure = None
        with client_of(options) as client, _progress(cohort.size) as show:
            tally = Tally(show)
            try:
                if folder:
                    run_into_folder(client, cohort, folder, tally)
                else:
                    run_into_ledger(client, cohort, ledger, tally)
            except CovidNetsError as error:
                if not tally.statuses["ok"] or isinstance(error, UsageError):
                    raise
                failure = error
            except KeyboardInterrupt:
                if folder:
                    log.info("stopped; the same command goes on from here")
                raise
        sys.stdout.writelines(FORMATS[options.format](ledger))
        sys.stdout.flush()

    if folder and not failure:
        hint = "" if tally.exams else "; pictures get a report with --study-per-folder"
        earlier = f"; {tally.earlier_exams} of {tally.exams} exams were there already"
        log.info(
            "wrote the results to %s%s%s", folder.path, hint, earlier * bool(tally.earlier_exams)
        )
    classified, skipped, failed = (tally.statuses[each] for each in ("ok", "skipped", "error"))
    model = f" by model {ledger.model.id} ({ledger.model.engine})" if ledger.model else ""
    log.info(
        "%d classified%s, %d skipped, %d failed. %s", classified, model, skipped, failed, NOTICE
    )
    if failure:
        raise failure
    return 1 if failed or not classified else 0


def client_of(options: Namespace) -> "Client":
    from covidnets.app.client import Client
    from covidnets.client.transport import Tls

    files = options.tls_ca, options.tls_cert, options.tls_key
    return Client(
        options.url and ",".join(options.url),
        tls=Tls(*files) if options.tls or any(files) else None,
        timeout=options.timeout,
        concurrency=options.concurrency,
        repository=options.repository,
    )


def _listed(sources: "Iterable[Source]") -> "Iterator[Source]":
    said = time.monotonic()
    for count, source in enumerate(sources, 1):
        if time.monotonic() - said >= _LOG_EVERY_SECONDS:
            said = time.monotonic()
            log.info("found %d slices so far", count)
        yield source


@contextmanager
def _progress(total: int) -> "Iterator[Callable[[Tally], object]]":
    if total > 1 and sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(total=total, unit=" slices", leave=False) as bar:
            yield lambda tally: bar.update(tally.slices - bar.n)
        return
    said, exams = time.monotonic(), 0

    def say(tally: "Tally") -> None:
        """After the first exam, after others at most once a second, and now and then between."""
        nonlocal said, exams
        wait = _LOG_EVERY_SECONDS if tally.exams == exams else min(exams, 1)
        if time.monotonic() - said >= wait and tally.slices < total:
            said, exams = time.monotonic(), tally.exams
            log.info("%d of %d slices done; exams finished: %d", tally.slices, total, exams)

    yield say
