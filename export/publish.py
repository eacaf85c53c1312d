"""A whole export: graphs, engines, the parity gate, configs, and one atomic publication."""

import hashlib
import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from google.protobuf import text_format

from covidnets.engine_kinds import ENGINES
from covidnets.errors import DataError, ExportError
from covidnets.export import configs, engines
from covidnets.export.members import Graph, read_graphs
from covidnets.files import sha256_of, write_atomically
from covidnets.protocol import Member, ModelInfo
from covidnets.repository import (
    CALIBRATION,
    FORMAT_VERSION,
    MANIFEST,
    TEMPLATES,
    Manifest,
    Repository,
    Version,
)
from covidnets.software import software_digest
from covidnets.verdict.calibration import Calibration
from covidnets.weights import calibration_name, checkpoints_in

log = logging.getLogger(__name__)


def export(
    repository: Repository,
    paths: Sequence[Path] = (),
    engine: str | None = None,
    calibration: Path | None = None,
) -> Version:
    """Publish the checkpoints (by default the shipped ones) as the repository's current version.

    Without `calibration`, theirs is looked for beside them.
    """
    with repository.locked():
        attempt = partial(
            publish, repository, paths, calibration=calibration, engine_named=engine is not None
        )
        return engines.with_best_engine(engine, attempt)


def publish(
    repository: Repository,
    paths: Sequence[Path],
    engine: str,
    *,
    engine_named: bool,
    calibration: Path | None = None,
    follows_shipped: bool = False,
) -> Version:
    """One attempt, with one engine. The caller holds the repository's lock."""
    paths = checkpoints_in(paths)
    log.info("exporting %s for the %s engine", ", ".join(path.name for path in paths), engine)
    graphs = read_graphs(paths)
    weights = {graph.weights_sha256 for graph in graphs}
    calibration = calibration or _calibration_beside(paths, weights)
    if calibration and set(Calibration.load(calibration).weights) != weights:
        raise DataError(
            f"{calibration} was fitted for other weights: export it with its own checkpoints, "
            "or run `covidnets calibrate`"
        )
    try:
        with repository.publishing() as (draft, number):
            model = _describe(graphs, number, engine, calibration)
            parity = _write_models(draft, model, graphs)
            if calibration:
                # Beside the ONNX files too, so that they can be exported again.
                for copy in (draft / CALIBRATION, draft / "onnx" / calibration_name(weights)):
                    write_atomically(copy, calibration.read_bytes())
            served = [
                path for path in draft.rglob("*") if path.is_file() and path.suffix != ".onnx"
            ]
            digests = {str(path.relative_to(draft)): sha256_of(path) for path in sorted(served)}
            origin = follows_shipped, engine_named
            manifest = Manifest(model, software_digest(), parity, digests, *origin, FORMAT_VERSION)
            write_atomically(draft / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    except OSError as error:
        raise ExportError(
            f"cannot write to {repository.root}, so nothing was published: {error}"
        ) from error
    return Version.at(repository.root / "current")


def _calibration_beside(paths: Sequence[Path], weights: set[str]) -> Path | None:
    for path in paths:
        if (found := path.with_name(calibration_name(weights))).exists():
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
    native_plan = model.engine == "tensorrt" and _triton_serves_plans()
    for config in configs.shared_configs(model, [g.model.graph for g in graphs], native_plan):
        _write_model(draft, config, config.name, model.version)
    parity = {}
    for member, graph in zip(model.members, graphs, strict=True):
        config = configs.network_config(member.name, model.engine, graph.model.graph, native_plan)
        folder = _write_model(draft, config, "network", model.version)
        write_atomically(draft / "onnx" / f"{member.name}.onnx", graph.model.SerializeToString())
        found = engines.build_and_gate(
            model.engine, graph.model, folder / ENGINES[model.engine].file
        )
        log.info(
            "%s passed the parity gate: probabilities within %.1g",
            member.name,
            found["probabilities"],
        )
        parity[member.name] = found
    return parity


def _triton_serves_plans() -> bool:
    """The bundled Triton has only the Python backend."""
    found = shutil.which("tritonserver")
    return found is not None and (Path(found).resolve().parents[1] / "backends/tensorrt").is_dir()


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
