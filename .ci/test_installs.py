"""Real installs of the last commit, as the manual describes them. They need the package index."""

import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from covidnets.repository import Repository
from tests import servers
from tests.samples import write_series

ROOT = Path(__file__).parents[1]
GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost")
NEWEST = "python3.15"
SLICES = 8
PREDICT = "covidnets", "predict", "scan", "--format=json"


def call(*command, cwd, check=True):
    """As a new user: outside our own `make`, with no repository of ours, and a new cache folder."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cwd / "cache")}
    for name in ("ARGS", "COVIDNETS_REPOSITORY", "MAKEFLAGS", "MAKELEVEL"):
        environment.pop(name, None)
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and result.returncode), result.stderr
    return result


def classified(result):
    return sum(bool(each.get("probabilities")) for each in json.loads(result.stdout)["slices"])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_series(home / "scan", SLICES)
    call("git", "clone", ROOT, "my clone", cwd=home)
    yield home
    shutil.rmtree(home)


@pytest.fixture(scope="module")
def clone(home):
    """A new clone after `make run`, which fetches Triton's Python if it has the means."""
    clone = home / "my clone"
    fetch = ["PYTHON="] if shutil.which("micromamba") and platform.machine() == "x86_64" else []
    assert "passed the parity gate" in call("make", "run", *fetch, cwd=clone).stderr
    return clone


def test_make_run_takes_at_most_a_gigabyte_and_no_torch(clone):
    assert not list(clone.glob(".venv/lib/*/site-packages/torch*"))
    size = int(call("du", "-s", "--block-size=1", ".venv", cwd=clone).stdout.split()[0])
    print(f".venv takes {size / 1e6:.0f} MB")
    assert size <= 1e9


def test_make_run_writes_dicom_results_and_leaves_git_clean(home, clone):
    options = f"ARGS=--format=json --dicom --output {home}/results"
    assert classified(call("make", "-s", "run", f"INPUT={home}/scan", options, cwd=clone)) == SLICES
    assert list(home.glob("results/**/*.dcm"))
    assert not call("git", "status", "--porcelain", cwd=clone).stdout


def environment_of(python, folder):
    """A user's own environment, with none of our pins. Each test replaces its covidnets."""
    call(python, "-m", "venv", folder, cwd=folder.parent)
    return lambda program, *arguments, **options: call(
        folder / "bin" / program, *arguments, cwd=folder.parent, **options
    )


@pytest.fixture(scope="module")
def venv(home):
    return environment_of(sys.executable, home / "venv")


@pytest.fixture(scope="module")
def newest(home):
    if not shutil.which(NEWEST):
        pytest.skip(f"needs {NEWEST}")
    return environment_of(NEWEST, home / "newest")


def test_the_client_wheel_calls_a_server_from_the_newest_python(home, clone, newest):
    newest("pip", "wheel", "--no-deps", clone / "client")
    (wheel,) = home.glob("covidnets-*-py3-none-any.whl")
    assert wheel.stat().st_size < 1e6
    newest("pip", "install", wheel)
    server = servers.Server(clone / "model_repository")
    server.command[: len(servers.COVIDNETS)] = [clone / ".venv/bin/covidnets"]
    with server:
        remote = *PREDICT, "--url", server.url
        assert classified(newest(*remote, "--output=remote")) == SLICES
        refused = newest(*remote, "--output=refused", "--dicom", check=False)
    assert list(home.glob("remote/**/*.html"))
    assert "pip install './client[dicom-output]'" in refused.stderr
    assert "make serve" in newest(*PREDICT, check=False).stderr
    assert "make serve" in newest("covidnets", "doctor", check=False).stdout


def test_the_newest_python_exports_what_the_clone_serves(home, clone, newest):
    newest("pip", "install", f"{clone}[triton]")
    assert "passed the parity gate" in newest("covidnets", "export", "--repository=new").stderr
    roots = home / "new", clone / "model_repository"
    assert len({Repository(root).current().model.id for root in roots}) == 1


def test_both_builds_install_from_a_git_url(home, clone, venv):
    venv("pip", "install", f"covidnets @ {GIT_URL}#subdirectory=client")
    assert venv("covidnets", "--version").stdout.endswith("+client\n")
    assert "pip install '.[triton]'" in venv(*PREDICT, check=False).stderr
    venv("pip", "install", f"covidnets[triton] @ {GIT_URL}")
    assert_serves_as_the_clone_does(home, clone, venv)


def test_the_whole_wheel_holds_nothing_that_was_exported(home, clone, venv):
    venv("pip", "wheel", "--no-deps", clone)
    (wheel,) = home.glob("covidnets-*-linux_*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"covidnets"}
    assert not [name for name in names if "/versions/" in name or "/current" in name]
    venv("pip", "uninstall", "--yes", "covidnets")
    venv("pip", "install", f"{wheel}[triton]")
    assert_serves_as_the_clone_does(home, clone, venv)


def assert_serves_as_the_clone_does(home, clone, venv):
    shutil.rmtree(home / "cache/covidnets", ignore_errors=True)
    assert classified(venv(*PREDICT)) == SLICES
    roots = home / "cache/covidnets/model_repository", clone / "model_repository"
    assert len({Repository(root).current().model.id for root in roots}) == 1
