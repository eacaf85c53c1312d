"""Whether this machine can run a GPU engine. Without a driver, asking imports nothing heavy."""

import ctypes
from importlib.util import find_spec


def unavailable(oldest: tuple[int, int], *packages: str) -> str | None:
    """Why an engine that needs these packages and this compute capability cannot run, if so."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    for package in ("torch", *packages):
        if find_spec(package) is None:
            return f"the Python package {package} is not installed (pip install {package})"
    import torch

    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return f"no GPU is visible, or the driver is too old for CUDA {torch.version.cuda}"
    if (found := torch.cuda.get_device_capability()) < oldest:
        return "the GPU has compute capability {}.{}, below {}.{}".format(*found, *oldest)
    return None


def architecture() -> str:
    """The current GPU's, such as sm_90."""
    import torch

    return "sm_{}{}".format(*torch.cuda.get_device_capability())
