import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from covidnets import engines
from covidnets.engines import fused_gpu, nvidia, tensorrt
from covidnets.errors import EngineError

WITHOUT_A_DRIVER = """
import ctypes, sys
def missing(name): raise OSError(name)
from covidnets.engines import fused_gpu, tensorrt
ctypes.CDLL = missing
print(fused_gpu.unavailable(), tensorrt.unavailable(), sep="; ")
print(sorted({"torch", "triton", "tensorrt", "onnx"} & sys.modules.keys()))
"""


def test_asking_without_a_driver_imports_nothing_heavy():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_A_DRIVER], text=True)
    assert printed == "no NVIDIA driver is installed; no NVIDIA driver is installed\n[]\n"


@pytest.fixture
def machine(monkeypatch):
    """One on which both engines can run, until a test takes something away."""
    monkeypatch.delenv(tensorrt.PACKAGE_VARIABLE, raising=False)
    monkeypatch.setattr(nvidia, "ctypes", SimpleNamespace(CDLL=lambda name: None))
    monkeypatch.setattr(nvidia, "find_spec", lambda name: name)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="10.0.1"))
    assert (fused_gpu.unavailable(), tensorrt.unavailable()) == (None, None)
    assert nvidia.architecture() == "sm_90"
    return monkeypatch


@pytest.mark.parametrize(
    ("engine", "target", "value", "reason"),
    [
        ("fused-gpu", "torch.version.cuda", None, "built without CUDA"),
        ("fused-gpu", "torch.cuda.is_available", lambda: False, "no GPU is visible"),
        ("fused-gpu", "torch.cuda.get_device_capability", lambda: (7, 5), "7.5, below 8.0"),
        ("fused-gpu", "shutil.which", lambda name: None, "needs a C compiler"),
        ("fused-gpu", "sysconfig.get_path", lambda *_: "/nowhere", "needs Python's headers"),
        ("tensorrt", "torch.cuda.get_device_capability", lambda: (7, 0), "7.0, below 7.5"),
        ("tensorrt", "tensorrt.__version__", "8.6.1", "8.6.1 is older than 10"),
        (
            "tensorrt",
            "covidnets.engines.nvidia.find_spec",
            {"torch": True, "tensorrt_rtx": True}.get,
            "package tensorrt is not installed",
        ),
    ],
)
def test_loading_names_what_the_machine_lacks(machine, tmp_path, engine, target, value, reason):
    machine.setattr(target, value)
    with pytest.raises(EngineError, match=reason):
        engines.load(engine, tmp_path / "model")


def test_a_tensorrt_without_its_libraries_is_unavailable(machine):
    machine.setitem(sys.modules, "tensorrt", None)
    assert "tensorrt cannot be imported" in tensorrt.unavailable()
