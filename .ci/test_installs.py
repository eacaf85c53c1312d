"""Real installs of the last commit, as the manual describes them. They need the package index."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import servers
from tests.samples import write_series

ROOT = Path(__file__).parents[1]
SLICES = 8


def call(*command, cwd, check=True):
    """As a new user: with no repository of ours, and a cache folder of their own."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cwd / "cache")}
    environment.pop("COVIDNETS_REPOSITORY", None)
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and result.returncode), result.stderr
    return result


def classified(result):
    return [bool(each["label"]) for each in json.loads(result.stdout)["slices"]].count(True)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_series(home / "scan", SLICES)
    call("git", "clone", ROOT, "my clone", cwd=home)
    yield home
    shutil.rmtree(home)


@pytest.fixture(scope="module")
def clone(home):
    """A new clone after `make run`."""
    clone = home / "my clone"
    assert "passed the parity gate" in call("make", "run", cwd=clone).stderr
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


def test_the_client_wheel_calls_a_server_and_a_git_install_replaces_it(home, clone):
    """With numpy 2, and none of our pins, as in a user's own environment."""
    call(sys.executable, "-m", "venv", "venv", cwd=home)
    pip, covidnets = home / "venv/bin/pip", home / "venv/bin/covidnets"
    call(pip, "wheel", "--no-deps", clone / "client", cwd=home)
    (wheel,) = home.glob("covidnets-*-py3-none-any.whl")
    assert wheel.stat().st_size < 1e6
    call(pip, "install", wheel, "numpy>=2", cwd=home)

    predict = covidnets, "predict", "scan", "--format=json"
    with servers.Server(clone / "model_repository") as server:
        remote = call(*predict, "--url", server.url, "--output=remote", cwd=home)
        refused = call(
            *predict, "--url", server.url, "--output=d", "--dicom", cwd=home, check=False
        )
    assert classified(remote) == SLICES
    assert list(home.glob("remote/**/*.html"))
    assert "pip install './client[dicom-output]'" in refused.stderr
    assert "pip install '.[triton]'" in call(*predict, cwd=home, check=False).stderr
    assert "pip install '.[triton]'" in call(covidnets, "doctor", cwd=home, check=False).stdout

    call(pip, "install", f"covidnets[triton] @ git+{ROOT.as_uri()}", cwd=home)
    local = call(*predict, cwd=home)
    assert classified(local) == SLICES
    assert (home / "cache/covidnets/model_repository/current/release.json").exists()
    models = [json.loads(result.stdout)["model"] for result in (local, remote)]
    assert models[0] == models[1], "a wheel and a checkout of one commit serve one model"
