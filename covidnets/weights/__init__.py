"""The shipped checkpoints, and where any ensemble's calibration lies."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from covidnets.errors import UsageError

FOLDER = Path(__file__).parent
SHIPPED = tuple(FOLDER / f"{name}.safetensors" for name in ("covid_resnet", "covid_densenet"))
# What `covidnets export --model` offers.
MODELS = {"ensemble": SHIPPED, "fast": (FOLDER / "fast",)}


def checkpoints_in(paths: Sequence[Path]) -> list[Path]:
    """Files as they are, a folder as the networks in it, and nothing as the shipped pair."""
    found = []
    for path in paths or SHIPPED:
        inside = [*path.glob("*.safetensors"), *path.glob("*.onnx")] if path.is_dir() else [path]
        if not inside or not path.exists():
            raise UsageError(f"there is no checkpoint at {path}")
        found += sorted(inside)
    return found


def require_one_task(paths: Sequence[Path], tasks: Sequence[object]) -> None:
    """`tasks` holds each checkpoint's classes and canvas."""
    for path, task in zip(paths, tasks, strict=True):
        if task != tasks[0]:
            raise UsageError(
                f"an ensemble needs one set of classes and one canvas, but {paths[0]} has "
                f"{tasks[0]} and {path} has {task}"
            )


def calibration_name(weights_sha256: Iterable[str]) -> str:
    """Named after its members, so that ensembles can share a folder and never swap calibrations."""
    digest = hashlib.sha256("".join(sorted(weights_sha256)).encode()).hexdigest()
    return f"{digest[:12]}.calibration"
