"""Builds the fused-gpu engine."""

from pathlib import Path

import onnx

from covidnets.engines.fused_gpu import save
from covidnets.engines.plan import compile_plan


def build(model: onnx.ModelProto, path: Path) -> None:
    """Write the engine for the current GPU, unless the kernels cannot run this network."""
    # Needs torch, which the CPU engine does without.
    from covidnets.engines.fused_gpu.launches import fuse

    fuse(compile_plan(model), "cpu")
    # Without the gate's reference values.
    bare = onnx.helper.make_model(model.graph, opset_imports=model.opset_import)
    save(path, bare.SerializeToString())
