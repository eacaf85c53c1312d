"""Telling users which extra to install, before an import fails halfway through a command."""

from importlib.util import find_spec

from covidnets.errors import UsageError

_MODULES = {
    "server": ("cv2", "platformdirs", "psutil", "safetensors"),
    "triton": ("pytriton",),
    "export": ("cv2", "onnx", "platformdirs", "safetensors"),
    "train": ("cv2", "huggingface_hub", "safetensors", "torch", "torchvision"),
    "dicom-output": ("highdicom",),
}


def require(*extras: str) -> None:
    missing = [extra for extra in extras if not all(map(find_spec, _MODULES[extra]))]
    if missing:
        raise UsageError(
            f"the {' and '.join(missing)} extra is missing. "
            "In a covidnets checkout, run: pip install '.[all]'"
        )
