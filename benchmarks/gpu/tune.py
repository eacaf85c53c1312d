"""Tunes every launch of the shipped networks on this GPU, and rewrites the shipped tile settings.

    python -m benchmarks.gpu.tune

It saves after each launch and skips those that this GPU has a tile for, so a rerun goes on where
the last one stopped.
"""

import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf

import torch

from benchmarks.gpu import harness
from covidnets.engines import cuda, fused_gpu, nvidia
from covidnets.engines.fused_gpu.tiles import SETTINGS, regime
from covidnets.files import write_atomically
from covidnets.server.cores import available_cores

_SIDES = (16, 32, 64, 128, 256)
_CHOICES = {
    "pixels": _SIDES,
    "outputs": _SIDES,
    "inputs": _SIDES,
    "warps": (2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5, 6, 8),
    "registers": (96, 128, 168, 255),
}
# Some settings pay only together: more pixels need more warps, and wider blocks more registers.
_MOVES = [*([field] for field in _CHOICES), ["pixels", "warps"], ["outputs", "registers"]]
_REGISTER_FILE = 65536
# A smaller gain is noise, and each new tile is one more kernel to compile.
_WORTHWHILE = 0.97


def neighbours(tile):
    for fields in _MOVES:
        for step in (-1, 1):
            places = {field: _CHOICES[field].index(getattr(tile, field)) + step for field in fields}
            if all(0 <= place < len(_CHOICES[field]) for field, place in places.items()):
                moved = tile._replace(**{f: _CHOICES[f][place] for f, place in places.items()})
                if 32 * moved.warps * moved.registers <= _REGISTER_FILE:
                    yield moved


class Climb:
    """Moves to the cheapest neighbour until none is clearly cheaper."""

    def __init__(self, start):
        self.start, self.tile, self.costs = start, start, {}

    def untried(self):
        """Empty once the climb is over."""
        return [tile for tile in (self.tile, *neighbours(self.tile)) if tile not in self.costs]

    def step(self, cost):
        self.costs |= {tile: cost(tile) for tile in self.untried()}
        best = min(self.costs, key=self.costs.get)
        if self.costs[best] < _WORTHWHILE * self.costs[self.tile]:
            self.tile = best


class Bench:
    """One network at one batch size, with a climb for each launch that has no saved tile."""

    def __init__(self, member, batch, path):
        self.batch, self.path, self.tensors = batch, path, member.tensors(batch)
        self.schedule = schedule = member.schedule()
        self.workspace = schedule.workspace(batch)
        saved = json.loads(path.read_text()).get(nvidia.architecture(), {}).get(regime(batch), {})
        launches = {schedule.name(launch): launch for launch in schedule.launches}
        self.climbs = {
            name: (launch, Climb(schedule.tile(launch, batch)))
            for name, launch in launches.items()
            if name not in saved
        }

    def bind(self, launch, tile):
        return self.schedule.bind(launch, tile, self.workspace, self.tensors)

    def untried(self):
        return [
            self.bind(launch, tile)
            for launch, climb in self.climbs.values()
            for tile in climb.untried()
        ]

    def step(self):
        for launch in self.schedule.launches:
            name = self.schedule.name(launch)
            current = self.bind(launch, self.schedule.tile(launch, self.batch))
            tuned, climb = self.climbs.get(name, (None, None))
            if tuned is launch:
                climb.step(self._cost(launch, current, climb))
                if not climb.untried():
                    self._finish(name, climb)
            # Later launches read what it writes.
            current()

    def _finish(self, name, climb):
        del self.climbs[name]
        save(self.path, nvidia.architecture(), self.batch, name, climb.tile)
        before, after = (1e6 * climb.costs[tile] for tile in (climb.start, climb.tile))
        print(f"batch {self.batch}, {name}: {before:.1f} to {after:.1f} us with {list(climb.tile)}")

    def _cost(self, launch, current, climb):
        """A tile's seconds, or infinity if it is of no use."""
        from triton.errors import TritonError

        keys = [key for key in ("target", "reduced") if key in launch.views]
        written = [current.arguments[key].data for key in keys] or self.tensors[1:]
        current()
        wanted = [tensor.clone() for tensor in written]

        def cost(tile):
            call = self.bind(launch, tile)
            if tile != climb.tile and _settings(call) == _settings(self.bind(launch, climb.tile)):
                return inf
            for tensor in written:
                tensor.fill_(torch.nan)
            try:
                compiled = call()
            except (TritonError, RuntimeError):
                # Too large for the GPU, or for the compiler. A broken GPU fails again here.
                torch.cuda.synchronize()
                return inf
            pairs = zip(written, wanted, strict=True)
            if not all((a - b).abs().max() <= 0.01 * b.abs().max() for a, b in pairs):
                print(f"{self.schedule.name(launch)}: {tile} gives wrong results", file=sys.stderr)
                return inf
            return inf if getattr(compiled, "n_spills", 0) else harness.seconds(call)

        return cost


def save(path, architecture, batch, name, tile):
    settings = json.loads(path.read_text())
    settings.setdefault(architecture, {}).setdefault(regime(batch), {})[name] = tile
    # One tile to a line.
    text = re.sub(r"\[[^]]*]", lambda m: str(json.loads(m[0])), json.dumps(settings, indent=2))
    write_atomically(path, text + "\n")


def tune(members, path):
    """All launches climb in step, so that every core compiles, and then the GPU is timed alone."""
    benches = [Bench(member, batch, path) for batch in (cuda.CHUNK, 1) for member in members]
    while calls := [call for bench in benches for call in bench.untried()]:
        compile_ahead(calls)
        for bench in benches:
            bench.step()


def compile_ahead(calls):
    def warm_up(call):
        # One that fails will fail again when it is launched.
        with suppress(Exception):
            call.kernel.warmup(grid=call.grid, **call.arguments)

    with ThreadPoolExecutor(available_cores()) as pool:
        # Launches that follow each other share kernels, which two threads would both compile.
        pool.map(warm_up, random.sample(calls, len(calls)))


def _settings(call):
    return {name: value for name, value in call.arguments.items() if isinstance(value, int)}


if __name__ == "__main__":
    if reason := fused_gpu.unavailable():
        sys.exit(f"cannot tune here: {reason}")
    tune(harness.ensemble(), SETTINGS)
