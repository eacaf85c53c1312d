"""COVID-Nets chest-CT classifiers, served by NVIDIA Triton."""

from typing import TYPE_CHECKING

from covidnets.errors import CovidNetsError

__all__ = [
    "Client",
    "CovidNetsError",
    "ExamResult",
    "Prediction",
    "ResultsFolder",
    "SliceResult",
    "StudyResult",
    "Tls",
    "Volume",
    "write_output",
]

if TYPE_CHECKING:
    from covidnets.app.public import (
        Client,
        ExamResult,
        Prediction,
        ResultsFolder,
        SliceResult,
        StudyResult,
        Tls,
        Volume,
        write_output,
    )
else:

    def __getattr__(name):
        """On first use, so that the command line and the server's steps start without gRPC."""
        if name not in __all__:
            raise AttributeError(f"module 'covidnets' has no attribute {name!r}")
        from covidnets.app import public

        return getattr(public, name)
