"""The engines by name: what export, the repository and the server need to know of each."""

from typing import NamedTuple


class Limits(NamedTuple):
    """How far an engine's answers may lie from FP32 PyTorch's at the parity gate.

    Saturated probabilities hide errors, so the values behind them have limits too. Those are
    compared relative to their size, since FP16 and integers round relatively.
    """

    probabilities: float
    logits: float
    features: float
    maps: float
    opacity: float


PARITY = Limits(probabilities=0.01, logits=0.02, features=0.01, maps=0.02, opacity=0.01)
EIGHT_BIT = Limits(probabilities=0.05, logits=0.1, features=0.05, maps=0.1, opacity=0.05)


class EngineKind(NamedTuple):
    gpu: bool
    file: str = "model.engine"
    limits: Limits = PARITY
    # Whether export may choose it when no engine is named.
    automatic: bool = True


# Best first.
ENGINES = {
    "tensorrt": EngineKind(gpu=True, file="model.plan"),
    "fused-gpu": EngineKind(gpu=True),
    "fused-cpu": EngineKind(gpu=False),
    "fused-cpu-int8": EngineKind(gpu=False, limits=EIGHT_BIT, automatic=False),
}
