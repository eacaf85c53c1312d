"""Tunes every launch of the shipped networks on this GPU, and rewrites the shipped tile settings.

    python -m benchmarks.gpu.tune

It saves after each launch and skips those that this GPU has a tile for, so a rerun goes on where
the last one stopped.
"""

import json
import re
import sys

import torch

from benchmarks.gpu import harness
from covidnets.engines import cuda, fused_gpu, nvidia
from covidnets.engines.fused_gpu.tiles import SETTINGS, regime
from covidnets.files import write_atomically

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


def climb(tile, cost):
    """Move to the cheapest neighbour until none is clearly cheaper."""
    costs = {tile: cost(tile)}
    while True:
        costs |= {other: cost(other) for other in neighbours(tile) if other not in costs}
        best = min(costs, key=costs.get)
        if not costs[best] < _WORTHWHILE * costs[tile]:
            return tile, costs
        tile = best


def tune_launch(schedule, launch, workspace, tensors):
    """The best tile, and every tile's seconds. The launch's own results are left in place."""
    from triton.errors import TritonError

    start = schedule.tile(launch, len(tensors[0]))
    current = schedule.bind(launch, start, workspace, tensors)
    written = [current.arguments[key].data for key in ("target", "reduced") if key in launch.views]
    written = written or tensors[1:]
    current()
    wanted = [tensor.clone() for tensor in written]

    def cost(tile):
        call = schedule.bind(launch, tile, workspace, tensors)
        if tile != start and _settings(call) == _settings(current):
            return float("inf")
        for tensor in written:
            tensor.fill_(torch.nan)
        try:
            compiled = call()
        except (TritonError, RuntimeError):
            # Too large for the GPU, or for the compiler. A broken GPU fails again below.
            torch.cuda.synchronize()
            return float("inf")
        pairs = zip(written, wanted, strict=True)
        if not all(
            (found - right).abs().max() <= 0.01 * right.abs().max() for found, right in pairs
        ):
            print(f"{schedule.name(launch)}: {tile} gives wrong results", file=sys.stderr)
            return float("inf")
        return float("inf") if getattr(compiled, "n_spills", 0) else harness.seconds(call)

    best, costs = climb(start, cost)
    current()
    return best, costs


def save(path, architecture, batch, name, tile):
    settings = json.loads(path.read_text())
    settings.setdefault(architecture, {}).setdefault(regime(batch), {})[name] = tile
    # One tile to a line.
    text = re.sub(r"\[[^]]*]", lambda m: str(json.loads(m[0])), json.dumps(settings, indent=2))
    write_atomically(path, text + "\n")


def tune(members, path):
    for batch in (cuda.CHUNK, 1):
        for member in members:
            schedule, tensors = member.schedule(), member.tensors(batch)
            workspace = schedule.workspace(batch)
            for launch in schedule.launches:
                name, first = schedule.name(launch), schedule.tile(launch, batch)
                saved = json.loads(path.read_text()).get(nvidia.architecture(), {})
                if name in saved.get(regime(batch), {}):
                    # Later launches read what it writes.
                    schedule.bind(launch, first, workspace, tensors)()
                    continue
                best, costs = tune_launch(schedule, launch, workspace, tensors)
                save(path, nvidia.architecture(), batch, name, best)
                before, after = 1e6 * costs[first], 1e6 * costs[best]
                print(f"batch {batch}, {name}: {before:.1f} to {after:.1f} us with {list(best)}")


def _settings(call):
    return {name: value for name, value in call.arguments.items() if isinstance(value, int)}


if __name__ == "__main__":
    if reason := fused_gpu.unavailable():
        sys.exit(f"cannot tune here: {reason}")
    tune(harness.ensemble(), SETTINGS)
