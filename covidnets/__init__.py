"""COVID-Nets chest-CT classifiers, served by NVIDIA Triton."""

from importlib import import_module
from typing import TYPE_CHECKING

from covidnets.errors import CovidNetsError

if TYPE_CHECKING:
    from covidnets.client.api import Client
    from covidnets.client.output import write_output
    from covidnets.client.results import Prediction, SliceResult, StudyResult
    from covidnets.client.transport import Tls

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
    "Client": "api",
    "Prediction": "results",
    "SliceResult": "results",
    "StudyResult": "results",
    "Tls": "transport",
    "write_output": "output",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'covidnets' has no attribute {name!r}")
        return getattr(import_module(f"covidnets.client.{_HOMES[name]}"), name)
