import os
from contextlib import suppress

import pytest

from covidnets.errors import OverloadedError
from covidnets.protocol import Member, ModelInfo
from covidnets.server import admission, scratch
from covidnets.server.cores import Shares, available_cores, share_cores


def model(members, engine="fused-cpu", canvas=(253, 349)):
    return ModelInfo("m", 1, engine, (), canvas, (Member("a", "a", ""),) * members, None)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_bounds_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cores(tmp_path) == cores


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("cores", [2, 4, 8, 16, 32, 64, 192])
def test_the_networks_use_most_cores_and_never_too_many(cores, members):
    shares = share_cores(model(members), cores)
    busy = members * shares.instances * shares.threads
    assert 0.74 * cores <= busy <= cores - cores // 12


@pytest.mark.parametrize(
    ("cores", "expected"), [(1, (1, 1, 1)), (2, (1, 1, 2)), (4, (2, 1, 3)), (16, (7, 2, 5))]
)
def test_a_small_model_leaves_more_to_preprocessing(cores, expected):
    assert share_cores(model(1, canvas=(160, 224)), cores) == Shares(*expected)


def test_on_a_gpu_the_cores_go_to_preprocessing():
    assert share_cores(model(2, "tensorrt"), 16).preprocessors == 12


def test_request_counts_add_up_over_gpus(tmp_path, monkeypatch):
    metrics = """
nv_inference_exec_count{gpu_uuid="GPU-0",model="covid_resnet",version="1"} 1e+06
nv_inference_exec_count{gpu_uuid="GPU-1",model="covid_resnet",version="1"} 2
nv_inference_pending_request_count{model="covid_resnet",version="1"} 7
"""
    monkeypatch.setattr(scratch, "fetch", lambda *_: metrics)
    assert scratch.request_counts(tmp_path) == {
        (scratch.EXECUTED, "covid_resnet"): 1_000_002,
        (scratch.WAITING, "covid_resnet"): 7,
    }


def test_admission_follows_what_the_last_step_has_finished(tmp_path, monkeypatch):
    monkeypatch.setenv(scratch.VARIABLE, str(tmp_path))
    first, last = admission.Admission(limit=10), admission.Admission()

    def admit(slices):
        with suppress(OverloadedError), first.ticket(slices) as ticket:
            return ticket

    with suppress(ValueError), first.ticket(64):
        raise ValueError("a request that fails in the first step takes up no room")
    tickets = [admit(5), admit(5)]
    assert all(tickets)
    assert not admit(1)
    last.finish(tickets[0])
    assert admit(64)
    assert not admit(1)
    # Everything in flight was cancelled, so nothing will ever finish.
    monkeypatch.setattr(admission, "_SILENCE_NS", 0)
    last.finish(admit(1))
    monkeypatch.setattr(admission, "_SILENCE_NS", 10**12)
    assert admit(1)
