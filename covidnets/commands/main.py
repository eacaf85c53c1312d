"""The `covidnets` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from covidnets.commands import doctor, export, listen, predict, serve, training
from covidnets.errors import CovidNetsError
from covidnets.text import printable

log = logging.getLogger("covidnets")
# As a number, since Windows has no such signal.
_KILLED_BY_SIGPIPE = 141


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, record.getMessage().split("\n")))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "covidnets",
        description="Classify chest CT as covid, healthy or other. Not a medical device.",
    )
    parser.add_argument("--version", action="version", version=f"covidnets {version('covidnets')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (predict, listen, serve, export, training, doctor):
        module.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainText())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    # gRPC would log every failed handshake and reconnection; the client reports what matters.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        return int(options.run(options) or 0)
    except CovidNetsError as error:
        log.error("covidnets: %s", error)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, `head` say, has had enough. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _KILLED_BY_SIGPIPE
    except OSError as error:
        log.error("covidnets: %s", error)
        return 1
