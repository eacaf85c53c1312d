"""`covidnets listen`."""

import logging
import math
import signal
from argparse import ArgumentTypeError, Namespace
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from covidnets.commands import Commands, command, positive
from covidnets.commands.predict import add_client_options, client_of
from covidnets.errors import UsageError
from covidnets.extras import require

log = logging.getLogger(__name__)


def add_commands(commands: Commands) -> None:
    parser = command(commands, listen)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help="for the results and the spool")
    add("--send-to", metavar="AE@HOST:PORT", help="the PACS that gets the report and overlays")
    add("--host", default="127.0.0.1", help="address to listen on (default: 127.0.0.1)")
    add("--port", type=positive, default=11112, help="default: 11112")
    add("--ae-title", default="COVIDNETS", metavar="AE", help="default: COVIDNETS")
    add(
        "--allow",
        action="append",
        default=[],
        metavar="AE[@HOST]",
        help="admit only this caller; repeat for more. Needed unless --host is loopback",
    )
    add(
        "--quiet-period",
        type=_above_zero,
        default=10,
        metavar="SECONDS",
        help="an exam is complete when no image of it has come for so long (default: 10)",
    )
    add(
        "--spool-limit",
        type=_above_zero,
        default=20,
        metavar="GB",
        help="refuse images while so much waits for its result to be delivered (default: 20)",
    )
    add_client_options(parser)


def _above_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def listen(options: Namespace) -> None:
    """receive scans over DICOM, and send the results to a PACS, until stopped"""
    require("listen")
    from covidnets.app.listener.exams import Exams
    from covidnets.app.listener.nodes import Caller, Pacs, addresses_of, ae_title
    from covidnets.app.listener.receiver import Receiver
    from covidnets.app.listener.schedule import Schedule
    from covidnets.app.listener.spool import Spool
    from covidnets.reports.formats import NOTICE
    from covidnets.reports.output import ResultsFolder

    title, callers = ae_title(options.ae_title), list(map(Caller.parse, options.allow))
    pacs = Pacs.parse(options.send_to) if options.send_to else None
    if not (addresses := addresses_of(options.host)) or options.port >= 1 << 16:
        raise UsageError(f"{options.host}:{options.port} is not an address")
    if not (callers or all(address.is_loopback for address in addresses)):
        raise UsageError(f"to listen on {options.host}, name each caller with --allow AE@HOST")

    # Every step can be taken again, so stopping need not wait for one to finish.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        results = stack.enter_context(ResultsFolder(options.output, one_model=False))
        spool = Spool(options.output.absolute() / "spool", options.spool_limit * 1e9)
        receiver = Receiver(spool, (options.host, options.port), title, callers)
        stack.enter_context(closing(receiver))
        exams = Exams(spool, stack.enter_context(client_of(options)), results, title, pacs)
        log.info("listening as %s@%s:%d. %s", title, options.host, options.port, NOTICE)
        Schedule(spool, receiver, exams, results, options.quiet_period).run()
