"""Building an engine and passing it through the gate, with the next engine to fall back on."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx

from covidnets.engine_kinds import ENGINES
from covidnets.engines import load, unavailable, usable
from covidnets.errors import CovidNetsError, ExportError, UsageError
from covidnets.export import fused_cpu, fused_gpu, gate, tensorrt

log = logging.getLogger(__name__)

_BUILDERS: dict[str, Callable[[onnx.ModelProto, Path], None]] = {
    "tensorrt": tensorrt.build,
    "fused-gpu": fused_gpu.build,
    "fused-cpu": fused_cpu.build,
    "fused-cpu-int8": partial(fused_cpu.build, int8=True),
}
# With two, the gate's batches reach both ways in which a CPU engine shares out its work.
_GATE_THREADS = 2


class EngineFailedError(ExportError):
    """An engine could not be built or loaded, or failed the gate. Another may do."""


def with_best_engine[Result](requested: str | None, attempt: Callable[[str], Result]) -> Result:
    """`attempt(engine)` for the requested engine, or else for the best one that does not fail."""
    if requested is not None:
        return _with_named_engine(requested, attempt)
    engine, *others = usable()
    for following in others:
        try:
            return attempt(engine)
        except EngineFailedError as error:
            log.warning("%s. Moving on to the %s engine.", error, following)
            engine = following
    return attempt(engine)


def _with_named_engine[Result](engine: str, attempt: Callable[[str], Result]) -> Result:
    if engine not in ENGINES:
        raise UsageError(f"unknown engine {engine!r}; choose from {', '.join(ENGINES)}")
    try:
        if reason := unavailable(engine):
            raise EngineFailedError(f"cannot use {engine} here: {reason}")
        return attempt(engine)
    except EngineFailedError as error:
        others = [name for name in usable() if name != engine]
        advice = f" Try `covidnets export --engine {others[0]}`." if others else ""
        raise ExportError(f"{error}. Nothing was published.{advice}") from error


def build_and_gate(engine: str, model: onnx.ModelProto, path: Path) -> dict[str, float]:
    """Build an engine file, load it as the server will, and return its differences from PyTorch."""
    try:
        _BUILDERS[engine](model, path)
        loaded = load(engine, path, _GATE_THREADS)
        return gate.check(loaded, gate.Reference.attached_to(model), ENGINES[engine].limits)
    # Drivers and compilers raise every kind of exception.
    except Exception as error:
        cause = error if isinstance(error, CovidNetsError) else f"{type(error).__name__}: {error}"
        raise EngineFailedError(
            f"the {engine} engine of {model.graph.name} failed: {cause}"
        ) from error
