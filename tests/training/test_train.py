"""Training, calibrating, evaluating and reproducing, on a tiny data set."""

import errno
import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import wraps
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from covidnets.commands import training
from covidnets.commands.main import main
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.architectures import Network
from covidnets.networks.checkpoint import Checkpoint
from covidnets.training import loop
from covidnets.training.augment.acquisition import Augmentation
from covidnets.training.data.examples import load_examples
from covidnets.training.data.folders import find_folders
from covidnets.training.data.slice_table import read_slice_table
from covidnets.training.data.split_file import read_split
from covidnets.training.recipes import RECIPES
from covidnets.training.scoring import score
from covidnets.verdict.calibration import Calibration
from tests.servers import free_ports


@pytest.fixture(scope="module")
def options(data, parents):
    return [
        str(data),
        f"--split={data}/split.csv",
        f"--pretrained={parents}",
        "--canvas",
        "64",
        "96",
        "--batch-size=4",
    ]


@pytest.fixture(scope="module")
def train(options):
    return ["train", *options, "--networks=covid_densenet", "--epochs=2"]


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    assert main([*train, f"--output={output}"]) == 0
    return output


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_learns_and_leaves_frozen_layers_alone(name, data, tmp_path):
    entries = [
        each for each in read_split(data / "split.csv", find_folders(data)) if each.fold == 0
    ]
    examples = load_examples(entries, ("covid", "healthy", "other"), CanvasSize(32, 32), "training")
    labels = examples.targets.classes.int().argmax(1)
    examples = replace(
        examples, canvases=examples.canvases // 8 + 100 * labels.byte().view(-1, 1, 1)
    )
    recipe = replace(
        RECIPES[name],
        epochs=200,
        learning_rate=1e-3,
        scales=(1,),
        augmentation=Augmentation(),
    )
    torch.manual_seed(0)
    network = Network("covid_densenet", 3)
    before = {key: value.clone() for key, value in network.frozen.state_dict().items()}
    loop.fit(network, examples, examples, recipe, 0, loop.SavedState(tmp_path / "state", ""))
    assert score(network, examples.canvases)[0].argmax(1).tolist() == labels.tolist()
    changed = {
        key.split(".")[-1]
        for key, value in network.frozen.state_dict().items()
        if (value.cpu() != before[key]).any()
    }
    assert changed == (
        {"running_mean", "running_var", "num_batches_tracked"} if name == "paper" else set()
    )


def test_a_run_stopped_by_a_full_disk_resumes_to_the_same_weights(
    train, trained, tmp_path, monkeypatch, capsys
):
    if torch.cuda.is_available():
        pytest.skip("GPU training is not repeatable to the bit")
    room = iter([True] * 3)

    def fsync(_):
        if not next(room, False):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_SAVE_EVERY_SECONDS", 0)
        patch.setattr(os, "fsync", fsync)
        assert main([*train, f"--output={tmp_path}"]) == 1
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "covid_densenet.resume"}
    assert main([*train, f"--output={tmp_path}", "--seed=1"]) == 1
    assert main([*train, f"--output={tmp_path}"]) == 0
    assert "resuming at step 3" in capsys.readouterr().err
    name = "covid_densenet.safetensors"
    assert (tmp_path / name).read_bytes() == (trained / name).read_bytes()


def test_a_finished_run_is_never_overwritten_nor_raced(train, trained, capsys):
    import fcntl

    assert main([*train, f"--output={trained}", "--epochs=3"]) == 2
    with (trained / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert main([*train, f"--output={trained}"]) == 2
    said = capsys.readouterr().err
    assert "other data or settings" in said
    assert "another run" in said


@pytest.mark.parametrize(
    ("flags", "weight", "views"),
    [([], 2, 2), (["--consistency=0"], 0, 1), (["--consistency=.5"], 0.5, 2)],
)
def test_the_views_weight_reaches_the_training_loop(
    train, tmp_path, monkeypatch, flags, weight, views
):
    recipes = []
    monkeypatch.setattr("covidnets.training.train.fit", lambda *given: recipes.append(given[3]))
    assert main([*train, f"--output={tmp_path}", *flags]) == 0
    assert [(each.consistency, each.views) for each in recipes] == [(weight, views)]


def test_fine_tuning_keeps_what_the_checkpoint_learnt_and_saw(data, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("covidnets.training.train.fit", lambda *_: None)
    command = ["train", str(data), f"--split={data}/split.csv", f"--output={tmp_path}"]
    command += [
        "--networks=covid_densenet",
        "--classes",
        "healthy",
        "other",
    ]
    name, start = "covid_densenet.safetensors", tmp_path / "start.safetensors"
    first_run = Checkpoint.load(trained / name)
    before = replace(
        first_run, training_slices=frozenset({bytes(len(min(first_run.training_slices)))})
    )
    before.save(start)
    assert main([*command, f"--start-from={start}"]) == 0
    after = Checkpoint.load(tmp_path / name)
    assert after.canvas == CanvasSize(64, 96)
    torch.testing.assert_close(after.network.trunk.state_dict(), before.network.trunk.state_dict())
    for name, kept in after.network.classifier.named_parameters():
        earlier = before.network.classifier.get_parameter(name)[1:]
        torch.testing.assert_close(kept * after.training["temperature"], earlier)
    assert after.training_slices > before.training_slices
    assert len(after.training_slices & first_run.training_slices) == 8
    assert after.training["started_from"]["training"] == before.training
    first, second = (each.training["recipe"] for each in (before, after))
    assert (second["learning_rate"], second["scales"]) == (first["learning_rate"] / 2, [1])


def test_fine_tuning_refuses_a_start_that_leaks_or_is_missing(data, trained, tmp_path, capsys):
    command = ["train", str(data), f"--split={data}/split.csv", f"--output={tmp_path}"]
    command += [f"--start-from={trained}"]
    assert main([*command, "--networks=covid_densenet", "--fold=1"]) == 1
    assert "was trained on 6 of the validation or test slices" in capsys.readouterr().err
    assert main(command) == 2
    assert "needs one covid_resnet checkpoint and holds 0" in capsys.readouterr().err


def test_the_default_batch_grows_to_feed_every_process(options, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    batches = []
    monkeypatch.setattr(
        "covidnets.commands.training.train",
        wraps(training.train)(
            lambda given: batches.append(training._settings(given).recipe.batch_size)
        ),
    )
    assert (main(["train", options[0]]), batches) == (0, [32])


def test_a_checkpoint_holds_no_names(trained):
    path = trained / "covid_densenet.safetensors"
    assert load_file(path)["training_slices"].shape == (12, 16)
    assert b"Patient" not in path.read_bytes()


def test_evaluate_scores_test_folders_through_the_server(data, trained, tmp_path, capsys):
    arguments = ["evaluate", str(data), str(trained), f"--split={data}/split.csv"]
    assert main([*arguments, f"--output={tmp_path}/report.json", "--perturbed=2"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["slices"]["count"], report["studies"]["count"]) == (6, 3)
    assert not report["model"]["calibration_sha256"], "three studies are too few to calibrate on"
    assert [(group["value"], group["slices"]) for group in report["subgroups"]] == [("B", 2)] * 3
    assert len(report["labels_changed"]) == 10
    assert "image size alone" in capsys.readouterr().out


@pytest.fixture(scope="module")
def pooled(train, table, tmp_path_factory):
    """Trained on the folders and the table together."""
    output = tmp_path_factory.mktemp("pooled")
    assert main(["train", str(table), *train[1:], "--epochs=6", f"--output={output}"]) == 0
    return output


def test_only_data_with_opacity_estimates_gives_that_output(trained, pooled):
    networks = (Checkpoint.load(run / "covid_densenet.safetensors") for run in (trained, pooled))
    without, learnt = (each.network.opacity for each in networks)
    assert without is None
    assert learnt.weight.abs().sum() > 0


def test_evaluate_reports_each_source_apart(data, table, pooled, tmp_path, capsys):
    arguments = ["evaluate", str(table), str(pooled), f"--also={data}", f"--split={data}/split.csv"]
    assert main([*arguments, f"--output={tmp_path}/report.json", "--perturbed=0"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["model"]["calibration_sha256"]
    north, south, folders = report["sources"].values()
    counts = {truth: sum(row.values()) for truth, row in north["slices"]["called"].items()}
    assert counts == {"covid": 1, "healthy": 3, "other": 2}
    assert 0 < north["opacity_error"] <= 70
    assert list(south["studies"]["called"]) == ["healthy or other"]
    assert (south["opacity_error"], folders["studies"]["count"]) == (None, 3)
    assert (report["slices"]["count"], len(report["cases"])) == (12, 7)
    assert all(case["label"] for case in report["cases"]), "pictures with positions too"
    assert "south healthy or other" in capsys.readouterr().out


def test_evaluate_scores_left_out_sources_and_no_test_patient(table, trained, tmp_path):
    arguments = ["evaluate", str(table), str(trained), "--leave-out=south", "--perturbed=0"]
    assert main([*arguments, f"--output={tmp_path}/report.json"]) == 0
    scored = {case["path"] for case in json.loads((tmp_path / "report.json").read_text())["cases"]}
    assert scored == {
        str(each.folder.path)
        for each in read_slice_table(table)
        if not each.test and (each.fold == 0 or each.folder.source == "south")
    }


def test_calibrate_repeats_the_runs_calibration_and_never_overwrites_it(
    data, table, pooled, tmp_path, capsys
):
    command = ["calibrate", str(table), str(pooled), f"--also={data}", f"--split={data}/split.csv"]
    assert main(command) == 2
    assert "already exists" in capsys.readouterr().err
    assert main([*command, f"--output={tmp_path}/again"]) == 0
    (first,) = pooled.glob("*.calibration")
    assert Calibration.load(tmp_path / "again").rule == Calibration.load(first).rule
    assert main([*command[:3], f"--output={tmp_path}/few"]) == 1
    assert "at least 5 people of each class" in capsys.readouterr().err


def test_a_student_gets_its_teachers_answers_and_their_slices(train, pooled, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr("covidnets.training.train.fit", lambda _, slices, *__: shown.append(slices))
    command = [*train, f"--output={tmp_path}", "--canvas", "64", "64", f"--teachers={pooled}"]
    assert main(command) == 0
    student, teacher = (
        Checkpoint.load(it / "covid_densenet.safetensors") for it in (tmp_path, pooled)
    )
    entries = read_split(Path(train[2].removeprefix("--split=")), find_folders(Path(train[1])))
    entries = [each for each in entries if each.fold]
    theirs = load_examples(entries, teacher.classes, teacher.canvas, "")
    expected = score(teacher.network, theirs.canvases).probabilities
    assert shown[0].targets.taught.numpy() == pytest.approx(expected, abs=1e-5)
    assert student.training_slices == teacher.training_slices
    assert student.network.opacity
    assert main([*command, "--fold=1"]) == 1, "the teacher was trained on that fold"


def test_slices_that_were_trained_on_are_refused(data, trained, capsys):
    assert main(["evaluate", str(data), str(trained)]) == 1
    assert "trained on 12 of these slices" in capsys.readouterr().err
    assert (
        main(["calibrate", str(data), str(trained), f"--split={data}/split.csv", "--fold=1"]) == 1
    )
    assert "trained on these slices" in capsys.readouterr().err


def test_evaluate_refuses_a_server_of_other_weights(data, trained, server, capsys):
    assert (
        main(
            [
                "evaluate",
                str(data),
                str(trained),
                f"--split={data}/split.csv",
                f"--url={server.url}",
                "--perturbed=0",
            ]
        )
        == 1
    )
    assert "other weights" in capsys.readouterr().err


def test_training_runs_under_torchrun(train, trained, tmp_path):
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *launch,
        Path(__file__).with_name("each_rank.py"),
        *train,
        f"--output={tmp_path}",
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("epoch 2/2") == result.stderr.count("stays uncalibrated") == 1
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert torch.equal(first["weights"], second["weights"])
    assert first["batch sizes"] == second["batch sizes"] == [2 * RECIPES["default"].views] * 6
    together, alone = (
        load_file(folder / "covid_densenet.safetensors") for folder in (tmp_path, trained)
    )
    steps = "trunk.norm5.num_batches_tracked"
    assert together[steps] == alone[steps] == 6


def test_reproduce_writes_the_papers_tables_and_resumes(options, tmp_path, capsys):
    command = [
        "reproduce",
        *options,
        "--epochs=1",
        f"--output={tmp_path}",
        "--tasks",
        "covid-vs-healthy",
    ]
    assert main([*command, "--networks", "covid_resnet"]) == 0
    assert "| resnet50 | not run" in (tmp_path / "report.md").read_text()
    assert main(command) == 0
    assert "covid_resnet.safetensors is already trained" in capsys.readouterr().err
    assert main([*command[:-1], "covid-vs-other", "--networks", "covid_densenet"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())["tasks"]["covid-vs-healthy"]
    assert [(each["slices"]["count"], each["patients"]["count"]) for each in results.values()] == [
        (4, 2)
    ] * 6
    report = (tmp_path / "report.md").read_text()
    assert (report.count("Not run."), report.count("the paper's claim"), "93.96" in report) == (
        2,
        2,
        True,
    )
    assert {path.name for path in tmp_path.glob("*/*.png")} == {"confusion.png", "roc.png"}
