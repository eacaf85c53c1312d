"""What first use exports, and what it leaves alone."""

import json

import pytest

from covidnets import repository as versions
from covidnets.app import first_use
from covidnets.app.first_use import version_to_serve
from covidnets.engine_kinds import ENGINES
from covidnets.export import engines, publish
from covidnets.files import sha256_of
from covidnets.repository import Repository
from covidnets.verdict.calibration import Calibration
from covidnets.weights import calibration_name
from tests.models import write_checkpoints

# The calibration that release 0.2.0 shipped.
EARLIER_CALIBRATION = "0e14d64f4145575b5aab3bad04099f05ecd4d10dc4a4d686fb4554cac00d9d98"


def write_calibration(path, checkpoint, studies):
    Calibration(weights=(sha256_of(checkpoint),), validation={"studies": studies}).save(path)
    return path


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """The weights of two releases: one small network each, with its calibration."""
    checkpoints = []
    for seed in range(2):
        (path,) = write_checkpoints(tmp_path_factory.mktemp("weights"), ["covid_densenet"], seed)
        write_calibration(path.with_name(calibration_name([sha256_of(path)])), path, 20)
        checkpoints.append(path)
    return checkpoints


@pytest.fixture
def install(monkeypatch, releases):
    def install(release, software="the same"):
        monkeypatch.setattr(first_use, "SHIPPED", (releases[release],))
        monkeypatch.setattr(first_use, "FOLDER", releases[release].parent)
        for module in (versions, publish):
            monkeypatch.setattr(module, "software_digest", lambda: software)

    monkeypatch.setattr(first_use, "unavailable", lambda name: "no GPU")
    monkeypatch.setattr(engines, "usable", lambda: ["fused-cpu"])
    install(0)
    return install


@pytest.fixture
def root(tmp_path, install):
    return Repository(tmp_path / "repository")


def served(root):
    model = version_to_serve(root).model
    return model.version, model.members[0].weights_sha256, model.calibration_sha256


def as_format_1(root, calibration=None):
    """As 0.2.0 marked any export of the networks that it shipped."""
    path = root.root / "current/release.json"
    manifest = json.loads(path.read_text())
    manifest = {key: manifest[key] for key in ("model", "parity", "sha256")}
    manifest["model"]["calibration_sha256"] = calibration or manifest["model"]["calibration_sha256"]
    path.write_text(json.dumps(manifest | {"shipped": True, "software": "0.2.0"}))


@pytest.mark.parametrize("software", ["the same", "newer"])
def test_what_first_use_chose_follows_the_shipped_weights(root, install, releases, software):
    assert served(root)[:2] == served(root)[:2] == (1, sha256_of(releases[0]))
    install(1, software)
    assert served(root)[:2] == served(root)[:2] == (2, sha256_of(releases[1]))


@pytest.mark.parametrize("own_calibration", [False, True])
def test_an_export_outlasts_first_use_and_upgrades(
    root, install, releases, tmp_path, own_calibration
):
    own = write_calibration(tmp_path / "site", releases[0], 50) if own_calibration else None
    exported = publish.export(root, releases[:1], calibration=own).model
    chosen = sha256_of(releases[0]), sha256_of(own) if own else exported.calibration_sha256
    assert served(root) == (1, *chosen)
    install(1)
    assert served(root) == (1, *chosen)
    for number, software in enumerate(["newer", "newest"], 2):
        install(1, software)
        assert served(root) == served(root) == (number, *chosen)


def test_a_rollback_outlasts_first_use_and_upgrades(root, install):
    _, *first = served(root)
    install(1)
    served(root)
    root.roll_back()
    assert served(root) == (1, *first)
    install(1, "newer")
    assert served(root) == served(root) == (3, *first)


def test_what_the_last_release_chose_moves_to_the_new_weights(root, install, releases):
    served(root)
    as_format_1(root, EARLIER_CALIBRATION)
    install(1)
    assert served(root)[:2] == (2, sha256_of(releases[1]))


def test_a_calibration_exported_with_the_last_release_is_kept(root, install, releases, tmp_path):
    own = write_calibration(tmp_path / "site", releases[0], 50)
    publish.export(root, releases[:1], calibration=own)
    as_format_1(root)
    install(1)
    assert served(root) == served(root) == (2, sha256_of(releases[0]), sha256_of(own))


@pytest.fixture
def gpu(monkeypatch, install):
    """A machine whose fused-gpu engine is out of memory until the returned set is emptied."""
    failing, build_and_gate = {"fused-gpu"}, engines.build_and_gate

    def build(engine, model, path):
        if engine in failing:
            raise engines.EngineFailedError("out of memory")
        return build_and_gate("fused-cpu", model, path)

    monkeypatch.setattr(first_use, "unavailable", lambda name: name == "tensorrt")
    monkeypatch.setattr(engines, "usable", lambda: list(ENGINES)[1:3])
    monkeypatch.setattr(engines, "build_and_gate", build)
    return failing


@pytest.mark.parametrize("exported", [False, True])
def test_a_fallback_lasts_only_as_long_as_its_cause(root, gpu, releases, exported):
    first = publish.export(root, releases[1:]) if exported else version_to_serve(root)
    assert first.model.engine == "fused-cpu"
    assert version_to_serve(root) == first
    gpu.clear()
    model = version_to_serve(root).model
    assert (model.version, model.engine, model.members) == (2, "fused-gpu", first.model.members)
    assert model.calibration_sha256 == first.model.calibration_sha256


def test_a_named_engine_is_kept(root, gpu, install, releases):
    gpu.clear()
    named = publish.export(root, releases[:1], "fused-cpu")
    assert version_to_serve(root) == named
    install(0, "newer")
    assert version_to_serve(root).model.engine == "fused-cpu"
