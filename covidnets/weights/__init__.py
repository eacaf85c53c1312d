"""The shipped checkpoints, and where any ensemble's calibration lies."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

SHIPPED = tuple(
    Path(__file__).with_name(f"{name}.safetensors") for name in ("covid_resnet", "covid_densenet")
)


def calibration_name(weights_sha256: Iterable[str]) -> str:
    """Named after its members, so that ensembles can share a folder and never swap calibrations."""
    digest = hashlib.sha256("".join(sorted(weights_sha256)).encode()).hexdigest()
    return f"{digest[:12]}.calibration"
