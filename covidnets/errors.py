"""The one family of exceptions that covidnets raises on purpose."""


class CovidNetsError(Exception):
    """A failure whose message tells the user what to do about it."""

    exit_code = 1


class UsageError(CovidNetsError):
    """The command or call cannot work as it was written."""

    exit_code = 2


class ServerUnreachableError(CovidNetsError):
    """No server answered in time."""

    exit_code = 3


class OverloadedError(CovidNetsError):
    """The server has enough to do. The same request may succeed later."""


class RefusedError(CovidNetsError):
    """One input gets a reason instead of a label. The reason never quotes the input."""


class BadInputError(RefusedError):
    """The input is damaged, ambiguous or past a limit."""


class SkippedError(RefusedError):
    """The input is sound, but it is not an axial chest CT slice that shows lung."""


class DataError(CovidNetsError):
    """A data set, split file, checkpoint or calibration cannot be used."""


class ExportError(CovidNetsError):
    """An engine could not be built, verified or published."""


class EngineError(CovidNetsError):
    """A built engine cannot be loaded or run here."""
