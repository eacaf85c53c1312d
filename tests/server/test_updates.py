"""Switching versions under load, against the real Triton."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np

from covidnets import Client
from covidnets.imaging.canvas import CanvasSize
from tests import samples as scans
from tests.models import export, picture, pytorch_probabilities, write_checkpoints
from tests.servers import Server, run, wait_until


@contextmanager
def constant_load(server):
    """Collects (model, probabilities), and fails if any request does."""
    answers, stop = [], Event()

    def call():
        while not stop.wait(0.02):
            answer = server.classify(picture(0))
            model = json.loads(answer.as_numpy("MODEL").item())
            assert answer.get_response().model_version == str(model["version"])
            assert server.verdict(answer.as_numpy("RECORD")[0])["model"] == model["id"]
            answers.append((model["version"], answer.as_numpy("PROBABILITIES")[0]))

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call) for _ in range(3)]
        try:
            wait_until(lambda: answers)
            yield answers
        finally:
            stop.set()
    for caller in callers:
        caller.result()


def switched(server, *versions):
    said = [int(line.split()[2]) for line in server.log.splitlines() if line.startswith("serving")]
    return said == list(versions)


def test_updates_and_rollbacks_fail_no_request_and_mix_nothing(repository, checkpoints, tmp_path):
    # Another task, canvas and set of members: all that could differ.
    members = ["covid_densenet", "densenet121"]
    other = write_checkpoints(tmp_path, members, 1, ("covid", "healthy"), CanvasSize(96, 64))
    with Server(repository) as server, constant_load(server) as answers:
        export(repository, other)
        wait_until(lambda: switched(server, 1, 2))
        assert run("rollback", "--repository", repository).returncode == 0
        wait_until(lambda: switched(server, 1, 2, 1))
        count = len(answers)
        wait_until(lambda: len(answers) > count + 3)
        assert len(server.family()) == 7, "the old version's processes must be gone"
        assert "restarting" not in server.log
    expected = {
        1: pytorch_probabilities(checkpoints, [picture(0)]),
        2: pytorch_probabilities(other, [picture(0)]),
    }
    assert [answers[0][0], max(version for version, _ in answers), answers[-1][0]] == [1, 2, 1]
    for version, probabilities in answers:
        np.testing.assert_allclose(probabilities, expected[version][0], atol=0.01)


def test_a_job_that_spans_an_update_is_answered_by_one_model(repository, tmp_path):
    scans.write_series(tmp_path / "scan", count=12)
    newer = export(repository, write_checkpoints(tmp_path, seed=1)).model
    run("rollback", "--repository", repository)
    with Server(repository) as server, Client(server.url, concurrency=1) as client:
        before = client.predict(tmp_path / "scan")

        def update():
            if switched(server, 1):
                run("rollback", 2, "--repository", repository)
                wait_until(lambda: switched(server, 1, 2))

        during = client.classify([each.source for each in before.slices], progress=update)
        after = client.predict(tmp_path / "scan")
    assert during.model == after.model == newer != before.model
    assert [each.record for each in during.slices] == [each.record for each in after.slices]
    assert during.studies[0].probabilities == after.studies[0].probabilities


def test_a_damaged_version_is_refused_with_the_command_that_fixes_it(repository, checkpoints):
    newer = export(repository, checkpoints)
    run("rollback", "--repository", repository)
    engine = newer.path / "covid_resnet/2/model.engine"
    engine.write_bytes(engine.read_bytes()[:-1] + b"\x55")
    with Server(repository) as server:
        (repository / "next").symlink_to("versions/2")
        (repository / "next").replace(repository / "current")
        wait_until(lambda: "still serving version 1" in server.log)
        assert server.classify(picture(0)).get_response().model_version == "1"
    for command in ("demo", "doctor"):
        result = run(command, "--repository", repository)
        assert result.returncode == 1
        assert "is damaged or missing. Run `covidnets export`" in result.stderr + result.stdout
