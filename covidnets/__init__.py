"""COVID-Nets chest-CT classifiers, served by NVIDIA Triton."""

from importlib import import_module
from typing import TYPE_CHECKING

from covidnets.errors import CovidNetsError

if TYPE_CHECKING:
    from covidnets.client.api import Client
    from covidnets.client.results import Prediction, SliceResult, StudyResult
    from covidnets.client.transport import Tls
    from covidnets.reports.output import write_output

__all__ = [
    "Client",
    "CovidNetsError",
    "Prediction",
    "SliceResult",
    "StudyResult",
    "Tls",
    "write_output",
]

# Imported on first use, so that the command line and the server's steps start without gRPC.
_HOMES = {
    "Client": "client.api",
    "Prediction": "client.results",
    "SliceResult": "client.results",
    "StudyResult": "client.results",
    "Tls": "client.transport",
    "write_output": "reports.output",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'covidnets' has no attribute {name!r}")
        return getattr(import_module(f"covidnets.{_HOMES[name]}"), name)
