"""Finding a `tritonserver` to run: an installed one, or else the one in `nvidia-pytriton`."""

import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from covidnets.errors import UsageError
from covidnets.extras import require_server

# Release 25.07, the first without the published remote-code-execution flaws.
_FIRST_SAFE_VERSION = (2, 59, 1)
# Release 24.12, the first whose Python backend knows numpy 2.
_FIRST_NUMPY_2_VERSION = (2, 53, 0)
_MALLOC = {
    # With an arena for each of Triton's threads, each would keep its own peak of freed memory.
    "MALLOC_ARENA_MAX": "2",
    # Otherwise a slice's buffers go back to the kernel, and the next pays 1 ms in page faults.
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
}
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Triton:
    executable: Path
    bundled: bool

    @property
    def home(self) -> Path:
        return self.executable.parents[1]

    @property
    def version(self) -> tuple[int, ...]:
        """Empty, and so older than any, if it is not known. The bundled one does not tell."""
        try:
            text = (self.home / "TRITON_VERSION").read_text().strip().removesuffix("dev")
            return tuple(map(int, text.split(".")))
        except (OSError, ValueError):
            return ()

    @property
    def safe_on_a_network(self) -> bool:
        return self.version >= _FIRST_SAFE_VERSION

    def check_numpy(self) -> None:
        import numpy as np

        if self.version < _FIRST_NUMPY_2_VERSION and not np.__version__.startswith("1."):
            raise UsageError(
                "with numpy 2, a Triton before release 24.12, such as the bundled one, silently "
                "corrupts tensors. Run: pip install 'numpy<2'"
            )

    def backends(self, scratch: Path) -> Path:
        """The backend folder. The bundled one keeps a stub for each Python apart from the rest."""
        if not self.bundled:
            return self.home / "backends"
        folder = scratch / "backends" / "python"
        folder.mkdir(parents=True)
        stub = self.home / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
        for file in (stub, *(self.home / "backends" / "python").glob("*.*")):
            (folder / file.name).symlink_to(file)
        return folder.parent

    def environment(self) -> dict[str, str]:
        # The stub finds its Python environment through PATH.
        paths = {"PATH": [Path(sys.executable).parent]}
        if self.bundled:
            paths["LD_LIBRARY_PATH"] = [
                _libpython().parent,
                self.home.parents[1] / "nvidia_pytriton.libs",
            ]
        extended = {
            name: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
            for name, folders in paths.items()
        }
        # The cores are already divided between the steps, so no library may start its own pool.
        pools = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        return _MALLOC | os.environ | extended | pools


def find_triton() -> Triton:
    require_server()
    found = shutil.which("tritonserver")
    triton = Triton(Path(found).resolve(), bundled=False) if found else _bundled_triton()
    triton.check_numpy()
    return triton


def _bundled_triton() -> Triton:
    package = find_spec("pytriton")
    if package is None or package.origin is None:
        raise UsageError("nvidia-pytriton is installed but broken: install it again")
    if not _libpython().exists():
        raise UsageError(
            f"Triton's Python backend needs {_libpython()}. Install libpython{_PYTHON}, "
            "or use a Python built with --enable-shared."
        )
    return Triton(Path(package.origin).parent / "tritonserver/bin/tritonserver", bundled=True)


def _libpython() -> Path:
    return Path(sysconfig.get_config_var("LIBDIR"), f"libpython{_PYTHON}.so.1.0")
