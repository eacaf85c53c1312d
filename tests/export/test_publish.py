import resource
import shutil
import subprocess
import sys

import onnx
import pytest
from tritonclient.grpc import model_config_pb2

from covidnets.app.first_use import version_to_serve
from covidnets.errors import UsageError
from covidnets.export import configs, engines
from covidnets.protocol import MAX_BATCH
from covidnets.repository import Repository, Version
from covidnets.software import software_digest
from covidnets.weights import SHIPPED
from tests.models import CANVAS, export, write_checkpoints
from tests.servers import COVIDNETS, run, wait_until


def command(repository):
    """From the first version's ONNX files, which is quick."""
    return [
        "export",
        repository / "versions/1/onnx",
        "--repository",
        repository,
        "--engine=fused-cpu",
    ]


def assert_whole(repository, number):
    current = Repository(repository).current()
    current.verify()
    assert current.model.version == number == max(Repository(repository).numbers())


def test_building_and_gating_from_onnx_needs_no_torch(repository):
    code = "import sys; from covidnets.commands.main import main; "
    code += "sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, *command(repository)], check=True)
    first, second = Repository(repository).versions()
    assert first.model.id == second.model.id


def test_a_killed_export_leaves_the_last_version_whole(repository):
    with subprocess.Popen([*COVIDNETS, *command(repository)]) as process:
        wait_until((repository / "versions/.draft/onnx").exists)
        process.kill()
    assert_whole(repository, 1)
    assert run(*command(repository)).returncode == 0
    assert_whole(repository, 2)


def test_an_export_that_runs_out_of_room_leaves_the_last_version_whole(repository):
    result = run(
        *command(repository),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2),
    )
    assert (result.returncode, "nothing was published" in result.stderr) == (1, True)
    assert_whole(repository, 1)
    assert not (repository / "versions/.draft").exists()


def test_racing_exports_both_publish(repository):
    racers = [subprocess.Popen([*COVIDNETS, *command(repository)]) for _ in range(2)]
    assert [racer.wait() for racer in racers] == [0, 0]
    assert_whole(repository, 3)


def test_old_versions_are_deleted_unless_they_are_being_served(repository, checkpoints):
    with Version.at(repository / "current").hold():
        for _ in range(6):
            export(repository, [repository / "versions/1/onnx/covid_densenet.onnx"])
    assert Repository(repository).numbers() == [1, 3, 4, 5, 6, 7]
    assert Repository(repository).roll_back().model.version == 6
    with pytest.raises(UsageError, match="no such version"):
        Repository(repository).roll_back(2)


def test_exporting_mends_a_repository_whose_manifest_is_damaged(repository):
    (repository / "current/release.json").write_text("{")
    assert "Run `covidnets export`" in run("demo", "--repository", repository).stderr
    assert run(*command(repository)).returncode == 0
    assert_whole(repository, 2)


def test_first_use_keeps_a_users_own_weights(repository):
    assert version_to_serve(Repository(repository)).model.canvas == (CANVAS.height, CANVAS.width)


def test_a_version_from_another_release_is_rebuilt_from_its_own_weights(repository):
    manifest = repository / "current/release.json"
    manifest.write_text(manifest.read_text().replace(software_digest(), "earlier"))
    before, after = Repository(repository).current(), version_to_serve(Repository(repository))
    assert (after.model.version, after.stale, after.model.members) == (
        2,
        False,
        before.model.members,
    )
    with pytest.raises(UsageError, match="another release"):
        Repository(repository).roll_back()


def test_8_bit_precision_has_its_own_id_and_outlasts_an_upgrade(tmp_path):
    """With trained weights, since random ones are too sensitive for 8 bits."""
    repository = tmp_path
    export(repository, SHIPPED[1:])
    assert run(*command(repository), "--precision=int8").returncode == 0
    manifest = repository / "current/release.json"
    manifest.write_text(manifest.read_text().replace(software_digest(), "earlier"))
    version_to_serve(Repository(repository))
    default, exported, rebuilt = (each.model for each in Repository(repository).versions())
    assert exported.engine == rebuilt.engine == "fused-cpu-int8"
    assert default.id != exported.id == rebuilt.id
    refused = run("export", "--precision=int8", "--engine=tensorrt", "--repository", repository)
    assert (refused.returncode, "is for the CPU engine" in refused.stderr) == (2, True)


def test_a_version_or_a_copy_without_links_is_not_taken_for_an_empty_repository(repository):
    for root in (repository / "current", shutil.copytree(repository, repository.with_name("copy"))):
        with pytest.raises(UsageError):
            Repository(root)


def test_checkpoints_must_share_a_task_and_differ(checkpoints, tmp_path):
    binary = write_checkpoints(tmp_path, ["covid_densenet"], classes=("covid", "other"))
    with pytest.raises(UsageError, match="one set of classes"):
        export(tmp_path / "repository", [checkpoints[1], *binary])
    with pytest.raises(UsageError, match="twice"):
        export(tmp_path / "repository", binary * 2)


def test_an_engine_without_its_hardware_names_the_next_one(tmp_path):
    if not engines.unavailable("fused-gpu"):
        pytest.skip("this machine has a GPU")
    result = run("export", "--engine=tensorrt", "--repository", tmp_path)
    assert (result.returncode, "--engine fused-cpu" in result.stderr) == (1, True)


def test_tensorrt_plan_configs_fit_together(exported):
    version = Repository(exported).current()
    graph = onnx.load(version.path / "onnx/covid_resnet.onnx").graph
    network = configs.network_config("covid_resnet", "tensorrt", graph, native_plan=True)
    assert (network.platform, network.max_batch_size) == ("tensorrt_plan", MAX_BATCH)
    assert network.HasField("dynamic_batching")
    assert network.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_GPU
    shapes = {tensor.name: list(tensor.dims) for tensor in (*network.input, *network.output)}
    assert shapes == {"CANVAS": [64, 96], "LOGITS": [3], "FEATURES": [2048], "MAPS": [3, 2, 3]}

    for ensemble in configs.shared_configs(version.model, [graph] * 2, native_plan=True)[-2:]:
        steps = ensemble.ensemble_scheduling.step
        assert {step.model_version for step in steps} == {1}
        assert {*steps[1].input_map, *steps[1].output_map} == set(shapes)
        made = {name for step in steps for name in step.output_map.values()} | {
            ensemble.input[0].name
        }
        used = {name for step in steps for name in step.input_map.values()}
        assert made == used | {output.name for output in ensemble.output}
