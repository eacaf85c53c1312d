"""`covidnets predict` and `covidnets demo`."""

import io
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from covidnets.commands import Commands, add_repository, command, positive
from covidnets.errors import CovidNetsError, UsageError

if TYPE_CHECKING:
    from covidnets.scans.sources import Source

log = logging.getLogger(__name__)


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
    add("--output", type=Path, metavar="DIR", help="also write JSON, CSV and a report per study")
    add("--dicom", action="store_true", help="with --output, also write DICOM reports and overlays")
    add("--study-per-folder", action="store_true", help="treat each folder's pictures as one study")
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
        default=16,
        metavar="N",
        help="requests in flight (default: 16)",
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
    return _classify(list(find_sources(options.paths)), options)


def demo(options: Namespace) -> int:
    """classify a synthetic chest phantom, to check an installation"""
    from PIL import Image

    from covidnets.imaging.phantom import draw_phantom
    from covidnets.scans.sources import sources_in

    log.info("This slice is synthetic: a chest phantom drawn by code. Its label means nothing.")
    buffer = io.BytesIO()
    Image.fromarray(draw_phantom()).save(buffer, "PNG")
    return _classify(list(sources_in("synthetic-phantom.png", buffer.getvalue())), options)


def _classify(sources: "list[Source]", options: Namespace) -> int:
    from covidnets.client.api import Client
    from covidnets.client.results import InterruptedPredictionError
    from covidnets.client.transport import Tls
    from covidnets.reports.formats import FORMATS, NOTICE
    from covidnets.reports.output import check_output, write_output

    if options.output:
        check_output(options.output, options.dicom)
    elif options.dicom:
        raise UsageError("--dicom needs --output")
    if not sources:
        raise CovidNetsError("there are no files in the given folders")
    files = options.tls_ca, options.tls_cert, options.tls_key
    client = Client(
        options.url and ",".join(options.url),
        tls=Tls(*files) if options.tls or any(files) else None,
        timeout=options.timeout,
        concurrency=options.concurrency,
        repository=options.repository,
    )
    lost = None
    with client, _progress(len(sources)) as advance:
        try:
            prediction = client.classify(
                sources, study_per_folder=options.study_per_folder, progress=advance
            )
        except InterruptedPredictionError as error:
            prediction, lost = error.partial, error

    try:
        sys.stdout.write(FORMATS[options.format](prediction))
        sys.stdout.flush()
    finally:
        if options.output:
            write_output(prediction, options.output, options.dicom)
            hint = "" if prediction.studies else "; pictures get a report with --study-per-folder"
            log.info("wrote the results to %s%s", options.output, hint)
    classified, failed = prediction.count("ok"), prediction.count("error")
    model = (
        f" by model {prediction.model.id} ({prediction.model.engine})" if prediction.model else ""
    )
    skipped = prediction.count("skipped")
    log.info(
        "%d classified%s, %d skipped, %d failed. %s", classified, model, skipped, failed, NOTICE
    )
    if lost:
        raise lost
    return 1 if failed or not classified else 0


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], object]]:
    if total > 1 and sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(total=total, unit=" slices", leave=False) as bar:
            yield bar.update
    else:
        yield lambda: None
