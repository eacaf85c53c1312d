"""Builds the client wheel: the same distribution as the whole, without kernels or weights.

Under one name, either build replaces the other cleanly, and they never share files.
"""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).parents[1]
WHOLE = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
EXTRAS = ("dicom-output", "listen")
LEFT_OUT = ("kernels", "model_repository")
SUFFIXES = (".py", ".pyi", ".typed", ".html", ".css", ".js")


class Metadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata |= {key: WHOLE["project"][key] for key in metadata["dynamic"]}
        # pip keeps an installed build unless the versions differ.
        metadata["version"] += "+client"
        offered = metadata["optional-dependencies"]
        metadata["optional-dependencies"] = {extra: offered[extra] for extra in EXTRAS}


class Files(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["extra_metadata"][str(ROOT / "LICENSE")] = "LICENSE"
        for package, folder in WHOLE["tool"]["scikit-build"]["wheel"]["packages"].items():
            for path in () if folder in LEFT_OUT else (ROOT / folder).rglob("*"):
                if path.suffix in SUFFIXES and path != Path(__file__):
                    inside = path.relative_to(ROOT / folder).as_posix()
                    build_data["force_include"][str(path)] = f"{package}/{inside}"
