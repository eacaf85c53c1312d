"""The wheel, installed outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from covidnets import extras
from covidnets.errors import UsageError
from tests.models import picture

ROOT = Path(__file__).parents[1]


def test_the_wheel_classifies_a_slice_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    build = [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True, env=os.environ | {"PATH": path})
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"covidnets"}
    assert not [name for name in names if "/versions/" in name or "/current" in name]

    # A path entry lends the dependencies, but does not run the editable install's import hook.
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([*pip, "install", "--no-deps", "--target", packages, wheel], check=True)

    (tmp_path / "slice.png").write_bytes(picture(0))
    environment = {
        name: value for name, value in os.environ.items() if name != "COVIDNETS_REPOSITORY"
    }
    command = [home / "bin/python", "-m", "covidnets", "predict", "slice.png", "--format=json"]
    printed = subprocess.check_output(
        command, cwd=tmp_path, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert json.loads(printed)["slices"][0]["label"] in ("covid", "healthy", "other")
    assert (tmp_path / "covidnets/model_repository/current/release.json").exists()


@pytest.mark.parametrize(
    "target", ["run", "export", "serve", "train", "test", "lint", "bench", "test-gpu", "bench-gpu"]
)
def test_every_make_target_sets_up_first_and_keeps_paths_out_of_the_shell(target):
    command = ["make", "--dry-run", "--always-make", target, "INPUT=a'$(b)", "DATA=a'$(b)"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True)
    assert lines.index("-m venv") < lines.index("pip install") < lines.rindex(".venv/bin/")
    assert "a'" not in lines


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: name != "torch")
    with pytest.raises(UsageError, match=r"the train extra .* pip install '\.\[all\]'"):
        extras.require("export", "train")
