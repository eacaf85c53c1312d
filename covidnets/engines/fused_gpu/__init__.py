"""The fused Triton-language kernels as an engine. Importing this needs neither torch nor triton.

An engine file is a zip of the rewritten graph and a label, which names the GPU that passed the
gate. The kernels are compiled when it is loaded, and Triton keeps them in its own cache.
"""

import io
import os
import shutil
import sysconfig
import zlib
from pathlib import Path
from subprocess import CalledProcessError
from typing import TYPE_CHECKING
from zipfile import BadZipFile, ZipFile, ZipInfo

from covidnets.engines import nvidia
from covidnets.engines.interface import Engine
from covidnets.errors import EngineError, ExportError
from covidnets.files import write_atomically

if TYPE_CHECKING:
    from covidnets.engines.plan import Plan

FORMAT_VERSION = 1
# A chunk is padded to the next of these. They share their compiled kernels.
GRAPH_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 28)
_OLDEST_GPU = (8, 0)


def unavailable() -> str | None:
    if reason := nvidia.unavailable(_OLDEST_GPU, "triton", "onnx"):
        return reason
    # Triton compiles its launcher as a Python extension.
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "the triton package needs a C compiler (apt install gcc)"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "the triton package needs Python's headers (apt install python3-dev)"
    return None


def save(path: Path, graph: bytes) -> None:
    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        # A bare ZipInfo carries no time, so that equal engines are equal files.
        archive.writestr(ZipInfo("label"), _label())
        archive.writestr(ZipInfo("model.onnx"), graph)
    write_atomically(path, content.getvalue())


def load(path: Path) -> Engine:
    from triton.errors import TritonError

    from covidnets.engines import cuda
    from covidnets.engines.fused_gpu.schedule import Schedule
    from covidnets.engines.fused_gpu.tiles import shipped_tiles

    try:
        schedule = Schedule(_read(path), cuda.DEVICE, shipped_tiles(nvidia.architecture()))
        capacity = min(cuda.CHUNK, schedule.max_batch)
        batches = [*(batch for batch in GRAPH_BATCHES if batch < capacity), capacity]
        return cuda.CudaEngine(
            lambda: cuda.Lane(schedule.network(capacity), schedule.shapes, capacity, batches)
        )
    except (ExportError, TritonError, RuntimeError, OSError, CalledProcessError) as error:
        raise EngineError(f"cannot load {path}: {error}") from error


def _label() -> str:
    return f"fused-gpu format {FORMAT_VERSION} on {nvidia.architecture()}"


def _read(path: Path) -> "Plan":
    import onnx

    from covidnets.engines.plan import compile_plan

    try:
        with ZipFile(path) as archive:
            label, graph = archive.read("label").decode(), archive.read("model.onnx")
    except (BadZipFile, KeyError, ValueError, EOFError, zlib.error) as error:
        raise EngineError(f"{path} is not a whole fused-gpu engine ({error})") from error
    if label != _label():
        raise EngineError(f"{path} was built for {label}, and this is {_label()}")
    return compile_plan(onnx.load_from_string(graph))
