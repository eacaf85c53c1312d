"""Builds the fused-gpu engine."""

from pathlib import Path
from typing import TYPE_CHECKING

from covidnets.engines.fused_gpu import save, unavailable

if TYPE_CHECKING:
    import onnx

__all__ = ["build", "unavailable"]


def build(model: "onnx.ModelProto", path: Path) -> None:
    """Write the engine for the current GPU, unless the kernels cannot run this network."""
    from onnx import helper

    from covidnets.engines.fused_gpu.launches import fuse
    from covidnets.engines.plan import compile_plan

    fuse(compile_plan(model), "cpu")
    # Without the gate's reference values.
    bare = helper.make_model(model.graph, opset_imports=model.opset_import)
    save(path, bare.SerializeToString())
