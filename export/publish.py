"""A whole export: graphs, engines, the parity gate, configs, and one atomic publication."""

import hashlib
import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
from google.protobuf import text_format

from covidnets.errors import DataError, ExportError
from covidnets.export import configs, engines
from covidnets.export.members import Graph, read_graphs
from covidnets.files import sha256_of, write_atomically
from covidnets.protocol import Member, ModelInfo
from covidnets.repository import (
    CALIBRATION,
    MANIFEST,
    TEMPLATES,
    Manifest,
    Repository,
    Version,
    engine_file,
    software_digest,
)
from covidnets.server.binary import installed_triton
from covidnets.verdict.calibration import Calibration
from covidnets.weights import SHIPPED, calibration_name, checkpoints_in

log = logging.getLogger(__name__)


def export(
    repository: Repository, paths: Sequence[Path] = (), engine: str | None = None
) -> Version:
    """Publish the checkpoints (by default the shipped ones) as the repository's current version."""
    with repository.locked():
        return export_while_locked(repository, paths, engine)


def export_while_locked(
    repository: Repository, paths: Sequence[Path], engine: str | None
) -> Version:
    paths = checkpoints_in(paths)
    return engines.with_best_engine(engine, lambda name: _publish(repository, paths, name))


def _publish(repository: Repository, paths: Sequence[Path], engine: str) -> Version:
    log.info("exporting %s for the %s engine", ", ".join(path.name for path in paths), engine)
    graphs = read_graphs(paths)
    calibration = _find_calibration(paths, graphs)
    try:
        with repository.publishing() as (draft, number):
            model = _describe(graphs, number, engine, calibration)
            parity = _write_models(draft, model, graphs)
            if calibration:
                # Under its own name too, so that this version's ONNX files can be exported again.
                for copy in (draft / CALIBRATION, draft / "onnx" / calibration.name):
                    write_atomically(copy, calibration.read_bytes())
            served = [
                path for path in draft.rglob("*") if path.is_file() and path.suffix != ".onnx"
            ]
            digests = {str(path.relative_to(draft)): sha256_of(path) for path in sorted(served)}
            shipped = {graph.weights_sha256 for graph in graphs} == set(map(sha256_of, SHIPPED))
            manifest = Manifest(model, shipped, software_digest(), parity, digests)
            write_atomically(draft / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    except OSError as error:
        raise ExportError(
            f"cannot write to {repository.root}, so nothing was published: {error}"
        ) from error
    return Version.at(repository.root / "current")


def _find_calibration(paths: Sequence[Path], graphs: Sequence[Graph]) -> Path | None:
    weights = {graph.weights_sha256 for graph in graphs}
    for path in paths:
        if (found := path.with_name(calibration_name(weights))).exists():
            if set(Calibration.load(found).spaces) != weights:
                raise DataError(f"{found} was fitted for other weights: run `covidnets calibrate`")
            return found
    log.warning(
        "this ensemble has no calibration, so its study verdicts will be marked uncalibrated; "
        "`covidnets calibrate` fits one"
    )
    return None


def _describe(
    graphs: Sequence[Graph], number: int, engine: str, calibration: Path | None
) -> ModelInfo:
    seen: Counter[str] = Counter()
    members = []
    for graph in graphs:
        architecture = graph.model.graph.name
        seen[architecture] += 1
        name = architecture + (f"_{seen[architecture]}" if seen[architecture] > 1 else "")
        members.append(Member(name, architecture, graph.weights_sha256))
    fitted = sha256_of(calibration) if calibration else None
    weights = sorted(member.weights_sha256 for member in members)
    identity = msgspec.json.encode([weights, fitted, engine, software_digest()])
    return ModelInfo(
        id=hashlib.sha256(identity).hexdigest()[:12],
        version=number,
        engine=engine,
        classes=graphs[0].classes,
        canvas=graphs[0].canvas,
        members=tuple(members),
        calibration_sha256=fitted,
    )


def _write_models(
    draft: Path, model: ModelInfo, graphs: Sequence[Graph]
) -> dict[str, dict[str, float]]:
    triton = installed_triton()
    native_plan = model.engine == "tensorrt" and triton is not None and triton.has_tensorrt_backend
    for config in configs.shared_configs(model, [g.model.graph for g in graphs], native_plan):
        _write_model(draft, config, config.name, model.version)
    parity = {}
    for member, graph in zip(model.members, graphs, strict=True):
        config = configs.network_config(member.name, model.engine, graph.model.graph, native_plan)
        folder = _write_model(draft, config, "network", model.version)
        write_atomically(draft / "onnx" / f"{member.name}.onnx", graph.model.SerializeToString())
        found = engines.build_and_gate(
            model.engine, graph.model, folder / engine_file(model.engine)
        )
        log.info(
            "%s passed the parity gate: probabilities within %.1g",
            member.name,
            found["probabilities"],
        )
        parity[member.name] = found
    return parity


def _write_model(draft: Path, config: configs.Config, template: str, number: int) -> Path:
    folder: Path = draft / config.name / str(number)
    folder.mkdir(parents=True)
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    write_atomically(folder.parent / "config.pbtxt", text)
    if config.backend == "python":
        shutil.copyfile(TEMPLATES / template / "model.py", folder / "model.py")
        # A file of this name stops Python from caching bytecode, which Triton takes for an update.
        (folder / "__pycache__").touch()
    return folder
