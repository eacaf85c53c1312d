import numpy as np
from numpy.typing import NDArray

class Variant:
    @property
    def name(self) -> str: ...

def supported_variants() -> list[Variant]: ...

class Runner:
    def __init__(
        self,
        variant: Variant,
        calls: NDArray[np.int32],
        parameters: NDArray[np.uint8],
        arena_floats: int,
        threads: int,
        /,
    ) -> None: ...
    def run(
        self,
        canvases: NDArray[np.uint8],
        features: NDArray[np.float32],
        maps: NDArray[np.float32],
        /,
    ) -> None: ...
