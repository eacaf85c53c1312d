"""The networks to export, from checkpoints or from the ONNX files of an earlier export."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from covidnets.errors import DataError, UsageError
from covidnets.extras import require
from covidnets.files import sha256_of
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
        model = (
            onnx.load(path, load_external_data=False) if path.suffix == ".onnx" else _trace(path)
        )
        facts = json.loads({item.key: item.value for item in model.metadata_props}[_METADATA_KEY])
    except (OSError, DecodeError, KeyError) as error:
        raise DataError(f"{path} is not an ONNX file from `covidnets export`: {error}") from error
    return Graph(model, tuple(facts["classes"]), facts["sha256"])


def _trace(path: Path) -> onnx.ModelProto:
    require("train")
    from covidnets.export.to_onnx import to_onnx
    from covidnets.networks.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(path)
    model = to_onnx(checkpoint.network, checkpoint.canvas)
    facts = {"classes": checkpoint.classes, "sha256": sha256_of(path)}
    model.metadata_props.add(key=_METADATA_KEY, value=json.dumps(facts))
    return model
