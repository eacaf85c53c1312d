"""Describes the GPU and the software round it, and fails if no GPU engine can run."""

import shutil
import subprocess
import sys
from importlib.metadata import distributions

from covidnets.engine_kinds import ENGINES
from covidnets.engines import unavailable

if __name__ == "__main__":
    print(f"Python {sys.version}")
    for package in distributions():
        if package.name.startswith(("covidnets", "numpy", "onnx", "tensorrt", "torch", "triton")):
            print(package.name, package.version)
    if shutil.which("nvidia-smi"):
        fields = "name,compute_cap,memory.total,power.limit,driver_version"
        subprocess.run(["nvidia-smi", f"--query-gpu={fields}", "--format=csv"], check=False)
    reasons = {name: unavailable(name) for name, kind in ENGINES.items() if kind.gpu}
    for name, reason in reasons.items():
        print(f"{name}: {reason or 'can run'}")
    sys.exit(all(reasons.values()))
