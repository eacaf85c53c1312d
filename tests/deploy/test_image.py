"""The image's requirements, resolved for the image's Python against the real package index."""

import re
import shlex
import subprocess
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
PYTHON = re.search(r"python(\S+) -m venv", DOCKERFILE)[1]
# From NVIDIA's release notes: Python, TensorRT and glibc. Add a row before changing the release.
RELEASES = {"26.03": ("3.12", "10.16.0.72", "2_39")}
RELEASE = RELEASES[re.search(r"^FROM \S+:(\S+)-py3", DOCKERFILE, re.M)[1]]
# Every package must have a wheel, but for NVIDIA's two placeholders. Building the second would
# download gigabytes, so it is only looked for.
SETTINGS = """
[pip]
only-binary = [":all:"]
no-binary = ["covidnets", "tensorrt-cu13", "tensorrt-cu13-libs"]
dependency-metadata = [{ name = "tensorrt-cu13-libs" }]
"""


def resolve(tmp_path, arguments, python=PYTHON):
    (tmp_path / "uv.toml").write_text(SETTINGS)
    option, constraints, *requirements = (each.replace("/src", ".") for each in arguments)
    command = [find_uv_bin(), "pip", "compile", "-", option, constraints, "--system-certs"]
    command += [f"--python-version={python}", f"--python-platform=x86_64-manylinux_{RELEASE[2]}"]
    command += [f"--config-file={tmp_path / 'uv.toml'}", "--no-python-downloads"]
    return subprocess.run(
        command, input="\n".join(requirements), cwd=ROOT, capture_output=True, text=True
    )


def pip_arguments():
    return shlex.split(re.search(r"pip install --no-cache-dir (.*?)&&", DOCKERFILE)[1])


def test_everything_that_the_image_installs_exists_for_its_python(tmp_path):
    result = resolve(tmp_path, pip_arguments())
    assert result.returncode == 0, result.stderr
    pinned = dict(re.findall(r"^(\S+)==(\S+)", result.stdout, re.M))
    assert (PYTHON, pinned["tensorrt-cu13-bindings"]) == RELEASE[:2]
    assert {"aiohttp", "pynetdicom", "torch"} <= pinned.keys()
    assert "nvidia-pytriton" not in pinned, "the image has a Triton of its own"


def test_a_python_without_the_wheels_or_an_unpublished_tensorrt_would_be_noticed(tmp_path):
    assert "No solution" in resolve(tmp_path, pip_arguments(), python="3.14").stderr
    unpublished = [each.replace(RELEASE[1], "10.16.0.0") for each in pip_arguments()]
    assert "No solution" in resolve(tmp_path, unpublished).stderr
