import os
import shutil
from pathlib import Path

import pytest

from tests import models, servers


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("COVIDNETS_TEST_DATA"):
        pytest.skip("needs real scans: set COVIDNETS_TEST_DATA")
    return Path(os.environ["COVIDNETS_TEST_DATA"]).absolute()


@pytest.fixture(scope="session", autouse=True)
def _own_repository(tmp_path_factory):
    """No test may export into the checkout's repository or the user's cache."""
    os.environ["COVIDNETS_REPOSITORY"] = str(tmp_path_factory.mktemp("shipped"))


@pytest.fixture(scope="session")
def shipped():
    """The default repository, holding the shipped weights as the first use exports them."""
    result = servers.run("demo")
    assert result.returncode == 0, result.stderr
    return Path(os.environ["COVIDNETS_REPOSITORY"])


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Both COVID-Nets with random weights, on a canvas small enough to be quick."""
    return models.write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def exported(tmp_path_factory, checkpoints):
    """A repository of `checkpoints`, which no test changes."""
    root = tmp_path_factory.mktemp("exported")
    models.export(root, checkpoints)
    return root


@pytest.fixture
def repository(tmp_path, exported):
    """A copy of `exported` to change."""
    return shutil.copytree(exported, tmp_path / "repository", symlinks=True)


@pytest.fixture(scope="session")
def server(exported):
    """`covidnets serve` on `exported`, which no test disturbs."""
    with servers.Server(exported) as running:
        yield running


@pytest.fixture(scope="session")
def parents(tmp_path_factory):
    """Stand-ins for the ImageNet weights, under torchvision's names."""
    from safetensors.torch import save_file
    from torchvision.models import densenet121, resnet50

    folder = tmp_path_factory.mktemp("parents")
    for build in (resnet50, densenet121):
        save_file(build().state_dict(), folder / f"{build.__name__}.tv_in1k.safetensors")
    return folder
