"""How each launch is cut into programs. The settings ship in tiles.json: no server tunes.

That file maps an architecture, then a regime, then a launch's name or its kind, to a tile. What an
architecture lacks comes from "default", which fits the smallest shared memory of any GPU.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

SETTINGS = Path(__file__).with_name("tiles.json")
# A small batch has too few pixels to fill the GPU, and gains from smaller programs.
SMALL_BATCH = 4


class Tile(NamedTuple):
    pixels: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    registers: int  # the most for each thread: fewer lets more programs share a multiprocessor


# From a launch's kind, its name and the batch size.
Tiles = Callable[[str, str, int], Tile]


def regime(batch: int) -> str:
    return "small" if batch <= SMALL_BATCH else "large"


def shipped_tiles(architecture: str, path: Path = SETTINGS) -> Tiles:
    settings = json.loads(path.read_text())

    def tile(kind: str, name: str, batch: int) -> Tile:
        own = settings.get(architecture, {}).get(regime(batch), {})
        return Tile(*(own.get(name) or own.get(kind) or settings["default"][regime(batch)][kind]))

    return tile
