"""Runs every setting of every side in turn, round after round, on the same cores."""

import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np
import psutil

from benchmarks.peers import Runner, Setting
from covidnets.engine_kinds import PARITY
from covidnets.export.gate import differences

ROUNDS = 9
BATCH = 4
_BATCH_EVERY = 3  # a batch is several slices' worth of timing, so it needs fewer rounds
_PAUSE = 0.01  # lets the last entrant's threads stop spinning


@dataclass(eq=False)
class Entrant:
    """One side in one setting, with a runner for each network of the row."""

    side: str
    setting: Setting
    runners: list[Runner]
    side_by_side: bool = False  # the networks run at once, and not one after the other
    seconds: list[float] = field(default_factory=list)  # for each slice, in each round

    @property
    def one_slice(self):
        return self.setting.streams == self.setting.batch == 1

    def run(self, canvases, pool):
        """The seconds for each slice."""
        streams, batch = self.setting.streams, self.setting.batch
        batches = np.resize(canvases, (streams, batch, *canvases.shape[1:]))
        jobs = [[(runner, runner.prepare(part)) for runner in self.runners] for part in batches]
        if self.side_by_side:
            jobs = [[call] for job in jobs for call in job]

        def work(job):
            return [runner.logits(inputs) for runner, inputs in job]

        start = time.perf_counter()
        list((pool.map if len(jobs) > 1 else map)(work, jobs))
        return (time.perf_counter() - start) / (streams * batch)

    def logits_of_all(self, canvases):
        """Each network's, untimed."""
        batch = self.setting.batch
        batches = np.resize(canvases, (-(-len(canvases) // batch), batch, *canvases.shape[1:]))

        def work(part):
            return [runner.logits(runner.prepare(part)).copy() for runner in self.runners]

        with ThreadPoolExecutor(self.setting.streams) as pool:
            return np.concatenate(list(pool.map(work, batches)), 1)[:, : len(canvases)]


def take_turns(entrants, canvases, cores):
    with ThreadPoolExecutor(max(2, cores)) as pool:
        for entrant in entrants:
            entrant.run(canvases, pool)  # warms it up
        for index in range(ROUNDS):
            for entrant in entrants:
                if entrant.setting.batch == 1 or index % _BATCH_EVERY == 1:
                    time.sleep(_PAUSE)
                    entrant.seconds.append(entrant.run(np.roll(canvases[:64], index, 0), pool))


def race(entrants, canvases, references, cores):
    """Times the entrants that pass the parity gate, and returns them."""
    passed = []
    for entrant in entrants:
        if all(map(_agrees, entrant.logits_of_all(canvases), references)):
            passed.append(entrant)
        else:
            warnings.warn(f"{entrant.side} fails the gate with {entrant.setting}", stacklevel=1)
    take_turns(passed, canvases, cores)
    return passed


def fastest(entrants):
    return min(entrants, key=lambda entrant: median(entrant.seconds))


@contextmanager
def confined_to(cores):
    """Keeps the whole process on its first cores, with the threads that it already has."""
    allowed = sorted(os.sched_getaffinity(0))

    def confine(cpus):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cpus)

    confine(allowed[:cores])
    try:
        yield
    finally:
        confine(allowed)


def _agrees(logits, reference):
    """The gate, as far as logits go: the unmodified graph has no other output."""
    errors = differences(replace(reference, logits=logits), reference)
    return all(error <= getattr(PARITY, name) for name, error in errors.items())
