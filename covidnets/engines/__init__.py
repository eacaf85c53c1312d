"""The runtimes that run one network. `covidnets.engine_kinds` lists them."""

from pathlib import Path

from covidnets.engine_kinds import ENGINES
from covidnets.engines import fused_cpu, fused_gpu, tensorrt
from covidnets.engines.interface import INPUT, OUTPUTS, Engine, Outputs
from covidnets.errors import EngineError
from covidnets.repository import REBUILD, Version

__all__ = ["INPUT", "OUTPUTS", "Engine", "Outputs", "load", "load_member", "unavailable", "usable"]


def unavailable(name: str) -> str | None:
    """Why this machine cannot run the engine, if it cannot."""
    if name not in ENGINES:
        return f"the engines are {', '.join(ENGINES)}"
    if not ENGINES[name].gpu:
        return None
    return tensorrt.unavailable() if name == "tensorrt" else fused_gpu.unavailable()


def usable() -> list[str]:
    """The engines that export may choose on this machine, best first."""
    return [name for name, kind in ENGINES.items() if kind.automatic and not unavailable(name)]


def load(name: str, path: Path, threads: int = 1) -> Engine:
    """Load a built engine. Only a CPU engine has a use for threads."""
    if reason := unavailable(name):
        raise EngineError(f"the {name} engine cannot run here: {reason}")
    if not ENGINES[name].gpu:
        return fused_cpu.load(path, threads)
    return tensorrt.load(path) if name == "tensorrt" else fused_gpu.load(path)


def load_member(version: Version, member: str, threads: int = 1) -> Engine:
    """Load one network of an exported version."""
    engine = version.model.engine
    path = version.path / member / str(version.model.version) / ENGINES[engine].file
    try:
        return load(engine, path, threads)
    except EngineError as error:
        raise EngineError(f"{error}. {REBUILD}") from None
