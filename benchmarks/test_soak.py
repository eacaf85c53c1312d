"""The time to recover, and the long soak, on small networks so that it loads the plumbing."""

import time
from statistics import median

from benchmarks.stopwatch import replayed, report
from tests.models import export, write_checkpoints
from tests.servers import Server, wait_until
from tests.soak import soak

REQUESTS = 20_000


@replayed
def test_soak(benchmark, tmp_path):
    export(tmp_path / "repository", write_checkpoints(tmp_path))
    with Server(tmp_path / "repository") as server:
        started = time.perf_counter()
        memory = soak(server, REQUESTS)
        seconds = time.perf_counter() - started
        assert "restarting" not in server.log
    early, late = median(memory[1:5]), median(memory[6:])
    figures = {
        "soak: server MB, requests 4,000 to 10,000": early,
        "soak: server MB, requests 14,000 to 20,000": late,
    }
    report(benchmark, [seconds], "figures", figures=figures)
    assert late <= 1.05 * early


@replayed
def test_recovery(benchmark, server):
    seconds = []
    for model in ("preprocess", "covid_resnet", "combine"):
        server.backend(model).kill()
        started = time.perf_counter()
        wait_until(lambda: not server.ready())
        wait_until(server.ready)
        seconds.append(time.perf_counter() - started)
    report(
        benchmark,
        seconds,
        "figures",
        figures={"back in service after a killed backend, s": max(seconds)},
    )
