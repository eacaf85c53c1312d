"""A digest of the code between a scan's bytes and its answer, which comments do not change."""

import hashlib
import re
from functools import cache
from pathlib import Path

import covidnets.model_repository

_PACKAGE = Path(__file__).parent
_IN_PACKAGE = (
    *(f"{folder}/**/*.py" for folder in ("scans", "imaging", "engines", "verdict")),
    "server/steps/*.py",
    "engine_kinds.py",
    "probability.py",
    "protocol.py",
)
# A checkout keeps these folders at its top, and a wheel inside the package.
_TOP = Path(covidnets.model_repository.__file__).resolve().parents[1]
_AT_TOP = (
    "export/**/*.py",
    *(f"kernels/**/*.{suffix}" for suffix in ("h", "cpp", "cmake")),
    "model_repository/*/config.pbtxt",
    "model_repository/*/model.py",
)

# Syntax trees would differ between Pythons, and parsing would slow every start.
_STRING = r'''"""(?:\\.|[^\\])*?"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*\''''
_HASH_COMMENT = re.compile(rf"({_STRING})|#[^\n]*", re.DOTALL)
_SLASH_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_DOCSTRING = re.compile(r'(?:\A|(?<=:)\s*\n)\s*""".*?"""', re.DOTALL)


@cache
def software_digest() -> str:
    digest = hashlib.sha256()
    for root, patterns in ((_PACKAGE, _IN_PACKAGE), (_TOP, _AT_TOP)):
        for path in (path for pattern in patterns for path in sorted(root.glob(pattern))):
            digest.update(_without_comments(path).encode())
    return digest.hexdigest()


def _without_comments(path: Path) -> str:
    comment = _SLASH_COMMENT if path.suffix in (".h", ".cpp") else _HASH_COMMENT
    code = _DOCSTRING.sub("", comment.sub(r"\1", path.read_text("utf-8")))
    return "".join(f"{line.rstrip()}\n" for line in code.splitlines() if line.strip())
