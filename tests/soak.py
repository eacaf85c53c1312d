"""Many clients, mixed requests, a tenth of them bad, and every answer checked."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests import samples as scans
from tests.models import picture
from tests.servers import PATIENCE, inputs_of, rows

CLIENTS = 16


@cache
def files():
    good = [picture(seed) for seed in range(8)]
    good += [scans.dicom_bytes(scans.ct_dataset(scans.chest(seed))) for seed in range(8, 16)]
    noise = np.random.default_rng(0).integers(0, 256, (200, 300), np.uint8)
    return good, [b"", good[0][:999], good[-1][:-999], b"text", scans.picture_bytes(noise)]


def memory_mb(server):
    return sum(process.memory_full_info().pss for process in server.processes()) / 2**20


def soak(server, requests):
    """Raises on any wrong, swapped or missing answer. Returns the memory after each tenth."""
    good, bad = files()
    alone = server.classify(*good, *bad).as_numpy("RECORD")[:, 0]
    expected = dict(zip([*good, *bad], alone, strict=True))
    assert len(set(alone[: len(good)])) == len(good)

    def ask(connection, batch):
        while True:
            try:
                answer = connection.infer(
                    "covidnets", inputs_of({"IMAGE": rows(batch)}), client_timeout=PATIENCE
                )
                return answer.as_numpy("RECORD")[:, 0].tolist()
            except InferenceServerException as error:
                if "INVALID_ARGUMENT" in error.status():
                    return "refused"
                if "queue size" not in error.message():
                    raise
                time.sleep(0.1)

    def client(seed):
        rng = random.Random(seed)
        with triton.InferenceServerClient(server.url) as connection:
            for _ in range(-(-requests // (10 * CLIENTS))):
                batch = rng.choices(good, k=rng.choice([1, 1, 1, 1, 1, 1, 2, 3]))
                if rng.random() < 0.1:
                    batch[rng.randrange(len(batch))] = rng.choice(bad)
                lone_refusal = len(batch) == 1 and batch[0] in bad
                assert ask(connection, batch) == (
                    "refused" if lone_refusal else [expected[file] for file in batch]
                )

    memory = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for tenth in range(10):
            list(pool.map(client, range(tenth * CLIENTS, (tenth + 1) * CLIENTS)))
            memory.append(memory_mb(server))
    return memory
