"""The networks to export, from checkpoints or from the ONNX files of an earlier export."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from safetensors.numpy import load_file

from covidnets.errors import DataError, UsageError
from covidnets.export.gate import Reference
from covidnets.export.references import Traced
from covidnets.export.rewrites import write_graph
from covidnets.protocol import MAX_MEMBERS
from covidnets.weights import require_one_task

_METADATA_KEY = "covidnets_checkpoint"


@dataclass(frozen=True)
class Graph:
    """A network's ONNX graph and what it says about its checkpoint."""

    model: onnx.ModelProto
    classes: tuple[str, ...]
    weights_sha256: str

    @property
    def canvas(self) -> tuple[int, int]:
        _, height, width = self.model.graph.input[0].type.tensor_type.shape.dim
        return height.dim_value, width.dim_value


def read_graphs(paths: Sequence[Path]) -> list[Graph]:
    if len(paths) > MAX_MEMBERS:
        raise UsageError(f"an ensemble may have at most {MAX_MEMBERS} networks")
    graphs = [_read(path) for path in paths]
    require_one_task(paths, [(graph.classes, graph.canvas) for graph in graphs])
    if len({graph.weights_sha256 for graph in graphs}) < len(graphs):
        raise UsageError("the same checkpoint was given twice")
    return graphs


def _read(path: Path) -> Graph:
    try:
        is_onnx = path.suffix == ".onnx"
        model = onnx.load(path, load_external_data=False) if is_onnx else _write(path)
        facts = json.loads({item.key: item.value for item in model.metadata_props}[_METADATA_KEY])
    except OSError as error:
        raise DataError(f"cannot read {path}: {error}") from error
    except (DecodeError, KeyError) as error:
        raise DataError(f"{path} is not an ONNX file from `covidnets export`: {error}") from error
    return Graph(model, tuple(facts["classes"]), facts["sha256"])


def _write(checkpoint: Path) -> onnx.ModelProto:
    traced = Traced.shipped(checkpoint) or Traced.by_pytorch(checkpoint)
    model = write_graph(traced.outline, load_file(checkpoint), traced.canvas)
    Reference.unpack(traced.reference).attach(model)
    facts = {"classes": traced.classes, "sha256": traced.weights_sha256}
    model.metadata_props.add(key=_METADATA_KEY, value=json.dumps(facts))
    return model
