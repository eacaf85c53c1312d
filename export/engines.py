"""The engines that export can build."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

import onnx

from covidnets import engines
from covidnets.errors import EngineError, ExportError, UsageError
from covidnets.export import ENGINES, gate
from covidnets.server.cores import available_cores


def unavailable(engine: str) -> str | None:
    """Why this machine cannot run the engine."""
    return None if engine == "fused-cpu" else _builder(engine).unavailable()


def choose(requested: str | None) -> str:
    if requested is None:
        return next(engine for engine in ENGINES if not unavailable(engine))
    if requested not in ENGINES:
        raise UsageError(f"unknown engine {requested!r}; choose from {', '.join(ENGINES)}")
    if reason := unavailable(requested):
        raise ExportError(f"cannot use {requested} here: {reason}.{_advice(requested)}")
    return requested


def build_and_gate(engine: str, model: onnx.ModelProto, path: Path) -> dict[str, float]:
    """Build an engine file, load it as the server will, and return its differences from PyTorch."""
    try:
        _builder(engine).build(model, path)
        loaded = engines.load(engine, path, min(available_cores(), 4))
        return gate.check(loaded, gate.Reference.attached_to(model))
    except (ExportError, EngineError) as error:
        raise ExportError(
            f"the {engine} engine of {model.graph.name} failed, so nothing was published: "
            f"{error}.{_advice(engine)}"
        ) from error


def _builder(engine: str) -> ModuleType:
    return import_module(f"covidnets.export.{engine.replace('-', '_')}")


def _advice(failed: str) -> str:
    later = [engine for engine in ENGINES[ENGINES.index(failed) + 1 :] if not unavailable(engine)]
    return f" Try `covidnets export --engine {later[0]}`." if later else ""
