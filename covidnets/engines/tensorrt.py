"""A TensorRT plan as an engine: for the gate, and where Triton has no TensorRT backend."""

import logging
import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covidnets.engines import nvidia
from covidnets.engines.interface import INPUT, OUTPUTS, Engine
from covidnets.errors import EngineError

if TYPE_CHECKING:
    from torch import Tensor

# TensorRT-RTX has the same API, but lists no data-centre GPU and Triton's backend cannot load its
# plans. So it is never chosen just for being installed.
PACKAGE_VARIABLE = "COVIDNETS_TENSORRT_PACKAGE"
_OLDEST_GPU = (7, 5)
_OLDEST_VERSION = 10


def package() -> str:
    return os.environ.get(PACKAGE_VARIABLE) or "tensorrt"


def unavailable() -> str | None:
    if reason := nvidia.unavailable(_OLDEST_GPU, package()):
        return reason
    try:
        version = import_module(package()).__version__
    except (ImportError, OSError) as error:
        return f"{package()} cannot be imported: {error}"
    if package() == "tensorrt" and int(version.split(".")[0]) < _OLDEST_VERSION:
        return f"TensorRT {version} is older than {_OLDEST_VERSION}"
    return None


class Library:
    """The TensorRT module and its logger, of which a process has one that outlives all else.

    TensorRT reports a failure by returning None or False, and tells only the logger why.
    """

    def __init__(self, name: str) -> None:
        self.trt = trt = import_module(name)
        self.errors: list[str] = []
        errors = self.errors

        class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)
                elif severity == trt.ILogger.Severity.WARNING:
                    logging.getLogger(__name__).warning("TensorRT: %s", message)

        self.logger = Logger()

    def failure(self, action: str) -> str:
        reasons = "; ".join(self.errors) or "it gave no reason"
        self.errors.clear()
        return f"{self.trt.__name__} {self.trt.__version__} cannot {action}: {reasons}"


_library = cache(Library)


def library() -> Library:
    return _library(package())


class LoadedPlan:
    """A deserialised plan, checked to be one of ours."""

    def __init__(self, path: Path) -> None:
        self.library = library()
        # The runtime must outlive the engine.
        self._runtime = self.library.trt.Runtime(self.library.logger)
        self.engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if engine is None:
            raise EngineError(self.library.failure(f"load {path}"))
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        types = {name: engine.get_tensor_dtype(name) for name in names}
        trt = self.library.trt
        outputs = OUTPUTS if OUTPUTS[-1] in types else OUTPUTS[:-1]
        if types != {INPUT: trt.uint8} | dict.fromkeys(outputs, trt.float32):
            raise EngineError(f"{path} is not a covidnets plan: its tensors are {', '.join(types)}")
        self.names = INPUT, *outputs
        self.shapes = [tuple(engine.get_tensor_shape(name))[1:] for name in self.names]
        _, _, largest = engine.get_tensor_profile_shape(INPUT, 0)
        self.max_batch: int = largest[0]


class Context:
    """One execution of a plan at a time, with the memory for its activations."""

    def __init__(self, plan: LoadedPlan) -> None:
        self._context = plan.engine.create_execution_context()
        self._plan = plan
        if self._context is None:
            raise EngineError(plan.library.failure("make an execution context"))

    def __call__(self, *tensors: "Tensor") -> None:
        import torch

        context = self._context
        queued = (
            context.set_input_shape(INPUT, tuple(tensors[0].shape))
            and all(
                context.set_tensor_address(name, tensor.data_ptr())
                for name, tensor in zip(self._plan.names, tensors, strict=True)
            )
            and context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        )
        if not queued:
            raise EngineError(self._plan.library.failure("run the plan"))


def load(path: Path) -> Engine:
    from covidnets.engines.cuda import CHUNK, CudaEngine, Lane

    try:
        plan = LoadedPlan(path)
        # No CUDA graphs: a context that changes its batch size spoils those captured from it.
        return CudaEngine(lambda: Lane(Context(plan), plan.shapes, min(CHUNK, plan.max_batch)))
    except (OSError, RuntimeError, TypeError) as error:
        # A TensorRT constructor that cannot start CUDA raises TypeError.
        raise EngineError(f"cannot load {path}: {error}") from error
