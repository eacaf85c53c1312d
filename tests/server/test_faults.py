"""Crashes, overload and shutdown, against the real Triton."""

import itertools
import os
import re
import signal
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import psutil
import pytest

from covidnets import Client
from covidnets.client.results import InterruptedPredictionError
from covidnets.imaging.phantom import draw_phantom
from covidnets.scans.sources import Source
from covidnets.server import hangs, scratch, supervisor
from covidnets.server.hangs import Jobs, Watched, is_alive
from tests import samples as scans
from tests.models import canvases_of, picture
from tests.servers import (
    COVIDNETS,
    PATIENCE,
    Server,
    amend,
    claims_of,
    hold,
    inputs_of,
    leftovers,
    rows,
    wait_until,
)
from tests.soak import soak


def send(server, model="covidnets", timeout=PATIENCE, **tensors):
    """Without waiting. The future holds the error, or None."""
    future = Future()
    server.grpc.async_infer(
        model,
        inputs_of(tensors),
        lambda result, error: future.set_result(error),
        client_timeout=timeout,
    )
    return future


def started(server, model):
    return server.grpc.get_inference_statistics(model).model_stats[0].inference_count


def sources(count):
    return [Source(str(index), ".", partial(picture, index % 8)) for index in range(count)]


def at(step, action):
    """A progress callback that acts once, after so many slices."""
    steps = iter(range(1, 1 << 30))
    return lambda: next(steps) == step and action()


def assert_each_answered_once_and_rightly(prediction, count):
    assert [result.path for result in prediction.slices] == [str(index) for index in range(count)]
    first = [result.probabilities for result in prediction.slices[:8]]
    assert len({str(probabilities) for probabilities in first}) == 8
    assert [result.probabilities for result in prediction.slices] == [
        first[i % 8] for i in range(count)
    ]


def test_a_killed_or_suspended_process_turns_readiness_false_hangs_nothing_and_recovers(exported):
    with Server(exported) as server:
        faults = {
            "preprocess": signal.SIGKILL,
            "covid_resnet": signal.SIGSEGV,
            "combine": signal.SIGSTOP,
            "triton": signal.SIGSTOP,
        }
        for model, fault in faults.items():
            claims = claims_of(server.family())
            before = leftovers(claims)
            backend = server.triton() if model == "triton" else server.backend(model)
            pending = [send(server, IMAGE=rows([picture(0)] * 8)) for _ in range(4)]
            backend.send_signal(fault)
            wait_until(lambda: not server.ready())
            assert all("DEADLINE" not in str(future.result()) for future in pending)
            wait_until(server.ready)
            with Client(server.url) as client:
                assert client.predict(picture(0)).count("ok") == 1
            assert len(leftovers(claims)) == len(before) > 5


# By default a slice takes 0.2 s, of a job's allowance of 1 s. Some files never end.
SLUGGISH = """
    import time
    from covidnets.server import hangs

    hangs.JOB_SECONDS, hangs.SECONDS_PER_ROW = 1, 0

    class TritonPythonModel(TritonPythonModel):
        def answer(self, request):
            file = request.inputs()[0].as_numpy()[0, 0]
            time.sleep(3600 if file == b"block" else 0.2)
            while file == b"spin":
                pass
            return super().answer(request)
"""


def test_a_hung_backend_is_restarted_but_not_a_busy_one(repository):
    amend(repository, "preprocess", SLUGGISH)
    with Server(repository) as server:
        queued = [send(server, IMAGE=rows([picture(0)])) for _ in range(15)]
        assert [future.result() for future in queued] == [None] * 15
        assert "restarting" not in server.log
        for count, file in enumerate([b"block", b"spin"], 1):
            assert "UNAVAILABLE" in send(server, IMAGE=rows([file])).result().status()
            assert server.log.count("hung: restarting") == count
            wait_until(server.ready)
            wait_until(lambda: send(server, IMAGE=rows([picture(0)])).result() is None)


def test_a_backend_that_hangs_between_jobs_is_restarted(repository, tmp_path, monkeypatch):
    hangs_once = f"""
        import os, time

        class TritonPythonModel(TritonPythonModel):
            def execute(self, requests):
                if not os.path.exists("{tmp_path}/hung"):
                    os.mkdir("{tmp_path}/hung")
                    time.sleep(3600)
                return super().execute(requests)
    """
    amend(repository, "covid_resnet", hangs_once)
    monkeypatch.setattr(hangs, "_LOOK_EVERY_SECONDS", 0.5)
    faults = []
    monkeypatch.setattr(supervisor.log, "warning", lambda _, fault: faults.append(fault))
    with Client(repository=repository) as client:
        assert_each_answered_once_and_rightly(client.classify(sources(100)), 100)
    assert faults == ["stopped answering"]


@pytest.mark.parametrize(
    ("status", "cpu_per_check", "working", "fault"),
    [
        (psutil.STATUS_RUNNING, 0.01, True, None),
        (psutil.STATUS_RUNNING, 1, True, "hung"),
        (psutil.STATUS_SLEEPING, 0, False, None),
        (psutil.STATUS_TRACING_STOP, 0, False, "hung"),
    ],
    ids=["short of a core", "spinning", "idle", "held by a debugger"],
)
def test_waiting_for_a_core_is_no_hang(
    tmp_path, monkeypatch, status, cpu_per_check, working, fault
):
    monkeypatch.setenv(scratch.VARIABLE, str(tmp_path))
    process, cpu = psutil.Process(), itertools.count(0, cpu_per_check)
    process.status, process.cpu_times = lambda: status, lambda: (next(cpu), 0)
    watched = Watched(process, tmp_path)
    with Jobs().working_on(rows=1) if working else nullcontext():
        assert [watched.fault(interval=1) for _ in range(100)][::99] == [None, fault]


def test_a_restart_during_a_thousand_slices_loses_and_repeats_none(exported):
    with Server(exported) as first, Client(first.url) as client, ThreadPoolExecutor() as pool:
        second = Server(exported, ports=first.ports)
        restart = at(300, lambda: pool.submit(lambda: (first.kill(), second.__enter__())))
        prediction = client.classify(sources(1000), progress=restart)
        assert 0 < started(second, "covidnets") < 1000
        second.__exit__()
    assert_each_answered_once_and_rightly(prediction, 1000)


def test_a_study_spreads_over_replicas_and_survives_losing_one(exported, server, tmp_path):
    scans.write_series(tmp_path / "scan", count=120)
    with Client(server.url) as client:
        (expected,) = client.predict(tmp_path).studies
    with Server(exported) as other, Client([other.url, server.url], concurrency=4) as client:
        served = []
        lose = at(40, lambda: (served.append(started(other, "covidnets")), other.kill()))
        prediction = client.classify([each.source for each in expected.slices], progress=lose)
    assert 0 < served[0] < 60
    assert prediction.count("ok") == 120
    assert prediction.studies[0].probabilities == expected.probabilities


def test_a_server_that_stays_away_costs_only_the_slices_not_yet_answered(exported):
    with (
        Server(exported) as server,
        Client(server.url, timeout=2, concurrency=2) as client,
        pytest.raises(InterruptedPredictionError) as caught,
    ):
        client.classify(sources(100), progress=at(10, server.kill))
    statuses = [result.status for result in caught.value.partial.slices]
    assert statuses[:10] == ["ok"] * 10
    assert (len(statuses), statuses[-1], caught.value.exit_code) == (100, "error", 3)


@pytest.mark.parametrize("model", ["covidnets", "covidnets_canvas"])
def test_overload_is_refused_as_retryable_and_the_rest_is_answered(exported, model):
    files = [picture(0)] * 2
    tensors = (
        {"IMAGE": rows(files)} if model == "covidnets" else {"CANVAS": canvases_of(files * 16)}
    )
    with Server(exported) as server:
        errors = [
            future.result() for future in [send(server, model, **tensors) for _ in range(300)]
        ]
        assert 4 <= errors.count(None) < 300
        for error in filter(None, errors):
            assert "UNAVAILABLE" in error.status()
            assert "queue size" in error.message()
        server.infer(model, **tensors)


def test_direct_calls_to_the_inner_models_are_bounded_too(exported):
    calls = {
        "covid_resnet": {"CANVAS": canvases_of([picture(0)] * 8)},
        "preprocess": {"IMAGE": rows([scans.picture_bytes(draw_phantom(0), "JPEG")] * 4)},
    }
    with Server(exported) as server:
        for model, tensors in calls.items():
            pending = [send(server, model, **tensors) for _ in range(400)]
            through_the_ensemble = send(server, IMAGE=rows([picture(0)]))
            errors = [future.result() for future in pending]
            assert 100 < errors.count(None) < 400
            assert all("queue size" in error.message() for error in filter(None, errors))
            assert through_the_ensemble.result() is None
            server.infer(model, **tensors)


def test_requests_that_are_refused_or_given_up_leave_no_queue_to_look_stuck(exported):
    image, canvas = rows([picture(0)] * 2), canvases_of([picture(0)] * 8)
    calls = [("covidnets", {"IMAGE": image}), ("covid_resnet", {"CANVAS": canvas})] * 20
    calls += [("covidnets", {"IMAGE": rows([b""] * 65)}), ("covidnets_canvas", {"CANVAS": image})]
    gauge = re.compile(r"^nv_inference_pending_request_count\S+ (\S+)", re.M)
    with Server(exported) as server:
        pending = [send(server, model, timeout=0.05, **tensors) for model, tensors in calls]
        assert any("DEADLINE" in str(future.result()) for future in pending)
        assert server.classify(picture(0)).as_numpy("STATUS").item() == b"ok"
        wait_until(lambda: set(gauge.findall(server.metrics())) == {"0"})
        assert "restarting" not in server.log


def test_the_client_slows_down_under_overload(exported):
    with Server(exported) as server, Client(server.url, concurrency=512) as client:
        prediction = client.classify(sources(512))
        refused = (
            server.grpc.get_inference_statistics("covidnets").model_stats[0].inference_stats.fail
        )
    assert refused.count > 0
    assert_each_answered_once_and_rightly(prediction, 512)


@pytest.mark.parametrize("model", ["preprocess", "covid_resnet"])
def test_sigterm_drains_requests_in_flight(repository, tmp_path, model):
    gate = tmp_path / "gate"
    queued = re.compile(rf'{scratch.WAITING}{{model="{model}"\S* (\d+)')
    hold(repository, model, gate)
    with Server(repository) as server:
        family = server.family()
        claims = claims_of(family)
        assert leftovers(claims)
        gate.touch()
        pending = [send(server, IMAGE=rows([picture(0)]))]
        wait_until(gate.read_text)
        pending += [send(server, IMAGE=rows([picture(0)])) for _ in range(3)]
        # More cores bring more instances, which each hold some.
        wait_until(lambda: len(gate.read_text()) + int(queued.findall(server.metrics())[0]) == 4)
        server.process.terminate()
        assert not all(future.done() for future in pending)
        wait_until(lambda: not server.ready())
        # Longer than a server that does not wait takes to stop.
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        gate.unlink()
        assert [future.result() for future in pending] == [None] * 4
        assert server.process.wait(PATIENCE) == 0
        wait_until(lambda: not any(map(is_alive, family)))
    assert not leftovers(claims)


def test_a_killed_launcher_leaves_nothing(exported):
    with Server(exported) as server:
        claims = claims_of(server.family())
        assert len(leftovers(claims)) > 5
        server.kill()
    assert not leftovers(claims)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("processes", [2, 7], ids=["while starting", "while classifying"])
def test_an_interrupted_client_leaves_no_private_server(exported, tmp_path, number, processes):
    (tmp_path / "0.png").write_bytes(picture(0))
    for index in range(1, 500):
        (tmp_path / f"{index}.png").write_bytes(picture(0))
    command = [*COVIDNETS, "predict", tmp_path, "--repository", exported]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as client:
        parent = psutil.Process(client.pid)
        wait_until(lambda: len(parent.children(recursive=True)) >= processes)
        claims = wait_until(lambda: claims_of(parent.children(recursive=True)))
        if processes > 2:
            wait_until(lambda: any((path / "grpc:1").exists() for path in claims))
        family = parent.children(recursive=True)
        os.killpg(client.pid, number)
        printed, said = client.communicate(timeout=PATIENCE)
    assert (printed, said) == (b"", b"")
    assert client.returncode in (128 + number, -number)
    wait_until(lambda: not any(map(is_alive, family)) and not leftovers(claims))


def test_a_private_server_recovers_from_a_crash(exported):
    def crash():
        family = psutil.Process().children(recursive=True)
        next(
            each for each in family if each not in others and "stub" in each.name() + each.exe()
        ).kill()

    others = psutil.Process().children(recursive=True)
    with Client(repository=exported) as client:
        assert_each_answered_once_and_rightly(
            client.classify(sources(100), progress=at(20, crash)), 100
        )


def test_a_short_soak_gets_no_wrong_swapped_or_missing_answer(server):
    before = started(server, "covidnets")
    soak(server, 480)
    assert started(server, "covidnets") - before > 480
