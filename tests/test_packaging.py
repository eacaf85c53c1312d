"""The Makefile and the extras. .ci/test_installs.py makes real installs."""

import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from covidnets import extras
from covidnets.errors import UsageError
from tests.samples import write_series
from tests.servers import run

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def commands_of(*arguments, **options):
    command = ["make", "--dry-run", "--always-make", "ARGS=", *arguments]
    return subprocess.check_output(command, cwd=ROOT, text=True, **options)


@pytest.mark.parametrize(
    "target",
    [
        "run",
        "export",
        "serve",
        "train",
        "test",
        "lint",
        "bench",
        "test-gpu",
        "bench-gpu",
        "gpu-run",
    ],
)
def test_every_make_target_sets_up_first_and_keeps_paths_out_of_the_shell(target):
    lines = commands_of(target, "INPUT=a'$(b)", "DATA=a'$(b)")
    assert lines.index("-m venv") < lines.index("pip install") < lines.rindex(".venv/bin/")
    assert "a'" not in lines


@pytest.mark.parametrize(
    ("arguments", "installed"),
    [
        ("", "triton,listen"),
        ("--model fast --repository '{}'", "triton,listen"),
        ("'{}/my run'", "all"),
        ("--engine fused-cpu '{}/my run/a.safetensors'", "all"),
    ],
)
def test_make_export_installs_torch_only_for_ones_own_checkpoints(tmp_path, arguments, installed):
    (tmp_path / "my run").mkdir()
    (tmp_path / "my run/a.safetensors").touch()
    assert f"'.[{installed}]'" in commands_of(
        "export", "GPU=", f"ARGS={arguments.format(tmp_path)}"
    )


def test_a_gpu_brings_torch_to_make_export_but_not_to_make_run(tmp_path):
    (tmp_path / "nvidia-smi").touch(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert "'.[all]'" in commands_of("export", env=environment)
    assert "'.[triton,listen]'" in commands_of("run", env=environment)


@pytest.mark.parametrize(
    ("absent", "asked", "named"),
    [
        ({"highdicom", "torch"}, ["dicom-output"], "dicom-output"),
        ({"highdicom"}, ["listen"], "listen"),
        ({"torch"}, ["export", "train"], "train"),
        ({"onnx", "psutil"}, ["export", "server"], "server"),
        ({"onnx", "psutil", "torch"}, ["train", "export", "server"], "train,server"),
    ],
)
def test_the_smallest_extra_that_helps_is_named(monkeypatch, absent, asked, named):
    found = metadata.distributions
    monkeypatch.setattr(
        metadata, "distributions", lambda name: () if name in absent else found(name=name)
    )
    with pytest.raises(UsageError) as raised:
        extras.require(*asked)
    assert str(raised.value).endswith(f"pip install -e '.[{named}]'")


def test_make_refuses_another_python_before_it_touches_the_environment(tmp_path):
    (tmp_path / ".venv/kept").mkdir(parents=True)
    (tmp_path / "python").write_text("#!/bin/sh\necho Python 3.15.1")
    (tmp_path / "python").chmod(0o755)
    command = ["make", "-f", ROOT / "Makefile", ".venv/bin/pip3.12", "PYTHON=./python"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode
    assert "Triton needs Python 3.12" in result.stderr
    assert (tmp_path / ".venv/kept").exists()


def test_a_remote_caller_needs_nothing_of_the_server_or_of_unix(server, tmp_path):
    absent = "cv2 onnx platformdirs psutil safetensors torch"
    absent += " covidnets.engines._kernels covidnets.model_repository"
    code = f"""
import os, signal, sys
sys.modules.update(dict.fromkeys("fcntl resource {absent}".split()))
del os.sched_getaffinity, signal.SIGHUP, signal.SIGPIPE
from covidnets.commands.main import main
sys.exit(main())
"""
    write_series(tmp_path / "scan")
    command = ["predict", "scan", "--url", server.url, "--output=results"]
    subprocess.run([sys.executable, "-c", code, *command], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("results/**/*.html"))


def test_the_version_is_printed():
    assert run("--version").stdout == f"covidnets {PROJECT['version']}\n"


def test_every_requirement_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(Requirement(line).name) for line in lines if line[0] != "#"}
    groups = PROJECT["optional-dependencies"] | {"tensorrt": [], "": PROJECT["dependencies"]}
    named = {
        canonicalize_name(Requirement(line).name) for group in groups.values() for line in group
    }
    assert named - pinned == {"covidnets"}
