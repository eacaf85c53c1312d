"""The thresholds and calibration of one ensemble, stored beside its checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from covidnets.errors import DataError
from covidnets.files import write_atomically
from covidnets.imaging.screen import ScreenLimits
from covidnets.repository import Version
from covidnets.verdict.rule import StudyRule

# Format 1 lacks `weights`, the screen's `placement`, and the rule's focus and disease share,
# which default to none.
FORMAT_VERSION = 2
Features = NDArray[np.float32]


@dataclass(frozen=True)
class FeatureSpace:
    """Where one network's pooled features of validation slices lie."""

    mean: Features
    directions: Features
    typical_residual: Features

    def novelty(self, features: Features) -> Features:
        """The part of the features that the main directions do not explain."""
        centred = features - self.mean
        residual = centred - centred @ self.directions.T @ self.directions
        return np.asarray(np.linalg.norm(residual, axis=-1) / self.typical_residual)


class _Header(msgspec.Struct):
    format_version: int
    screen: ScreenLimits
    rule: StudyRule
    validation: dict[str, float]
    weights: tuple[str, ...] = ()


@dataclass(frozen=True)
class Calibration:
    """Left at its defaults, it is what weights without a calibration are served with."""

    screen: ScreenLimits = field(default_factory=ScreenLimits)
    rule: StudyRule = field(default_factory=StudyRule)
    # By the SHA-256 of each member's checkpoint. Without them, slices get no novelty.
    spaces: dict[str, FeatureSpace] = field(default_factory=dict)
    # What was measured when it was fitted.
    validation: dict[str, float] = field(default_factory=dict)
    # The SHA-256 of the checkpoints that it was fitted for, if there are no spaces to say so.
    weights: tuple[str, ...] = ()

    def novelty(self, weights: Sequence[str], features: Sequence[Features]) -> Features:
        pairs = zip(weights, features, strict=True)
        return np.asarray(np.mean([self.spaces[key].novelty(rows) for key, rows in pairs], 0))

    def save(self, path: Path) -> None:
        header = _Header(FORMAT_VERSION, self.screen, self.rule, self.validation, self.weights)
        tensors = {
            f"{weights}.{name}": np.ascontiguousarray(array, np.float32)
            for weights, space in self.spaces.items()
            for name, array in vars(space).items()
        }
        write_atomically(path, save(tensors, {"covidnets": msgspec.json.encode(header).decode()}))

    @classmethod
    def of(cls, version: Version) -> "Calibration":
        return cls.load(path) if (path := version.calibration_path) else cls()

    @classmethod
    def load(cls, path: Path) -> "Calibration":
        try:
            with safe_open(path, "np") as file:
                text = (file.metadata() or {})["covidnets"]
                if (found := msgspec.json.decode(text)["format_version"]) not in (1, 2):
                    raise DataError(f"{path} has calibration format {found}: upgrade covidnets")
                header = msgspec.json.decode(text, type=_Header)
                parts = FeatureSpace.__dataclass_fields__
                spaces = {
                    weights: FeatureSpace(*(file.get_tensor(f"{weights}.{part}") for part in parts))
                    for weights in {name.partition(".")[0] for name in file.keys()}  # noqa: SIM118
                }
        except (OSError, SafetensorError, KeyError, msgspec.DecodeError) as error:
            raise DataError(
                f"{path} is not a whole calibration ({error}): run `covidnets calibrate` again"
            ) from error
        weights = header.weights or tuple(sorted(spaces))
        return cls(header.screen, header.rule, spaces, header.validation, weights)
