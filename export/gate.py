"""The parity gate: an engine must answer as the FP32 PyTorch checkpoint does."""

import base64
import io
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from covidnets.engine_kinds import PARITY, Limits
from covidnets.engines import Engine, Outputs
from covidnets.errors import ExportError
from covidnets.imaging.canvas import PADDING, CanvasSize, Grey, fit
from covidnets.imaging.phantom import draw_phantom
from covidnets.probability import softmax

_METADATA_KEY = "covidnets_reference"


@dataclass(frozen=True)
class Reference:
    """Canvases, and what the checkpoint makes of them."""

    canvases: Grey
    outputs: Outputs

    def packed(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, self.canvases, *self.outputs.tensors.values())
        return buffer.getvalue()

    @classmethod
    def unpack(cls, packed: bytes) -> "Reference":
        canvases, *outputs = np.load(io.BytesIO(packed)).values()
        return cls(canvases, Outputs(*outputs))

    def attach(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=_METADATA_KEY, value=base64.b64encode(self.packed()))

    @classmethod
    def attached_to(cls, model: onnx.ModelProto) -> "Reference":
        text = next(entry.value for entry in model.metadata_props if entry.key == _METADATA_KEY)
        return cls.unpack(base64.b64decode(text))


def gate_canvases(size: CanvasSize) -> Grey:
    """Chest phantoms, which excite the features that scans do, and one rough texture."""
    rng = np.random.default_rng(0)
    texture = rng.normal(PADDING, 40, (size.height // 2 + 1, size.width // 2 + 1))
    images = [draw_phantom(seed)[96:-96, 48:-48] for seed in range(4)]
    images.append(texture.clip(0, 255).astype(np.uint8))
    return np.stack([fit(image, size)[0] for image in images])


def differences(found: Outputs, expected: Outputs) -> dict[str, float]:
    """The worst difference over the batch, for each quantity in `Limits` that the network has."""
    if (have := found.tensors.keys()) != (wanted := expected.tensors.keys()):
        raise ExportError(f"it gives {', '.join(have)}, and PyTorch gives {', '.join(wanted)}")
    worst = {
        "probabilities": float(np.abs(softmax(found.logits) - softmax(expected.logits)).max()),
        "logits": _relative(found.logits, expected.logits, floor=2),
        "features": _relative(found.features, expected.features),
        "maps": _relative(found.maps, expected.maps),
    }
    if found.opacity is not None and expected.opacity is not None:
        # A map whose values are all 1 is a wholly opaque lung.
        whole = float(np.sqrt(expected.opacity[0].size))
        worst["opacity"] = _relative(found.opacity, expected.opacity, floor=whole)
    return worst


def check(engine: Engine, reference: Reference, limits: Limits = PARITY) -> dict[str, float]:
    """Run the reference as a batch of one and a batch of the rest, and raise past any limit."""
    parts = [engine.run(canvases) for canvases in np.split(reference.canvases, [1])]
    found = differences(Outputs.joined(parts), reference.outputs)
    for name, difference in found.items():
        # Written so that NaN fails.
        if not difference <= (limit := getattr(limits, name)):
            raise ExportError(f"its {name} and PyTorch's differ by {difference:.3g}, above {limit}")
    return found


def _relative(
    found: NDArray[np.float32], expected: NDArray[np.float32], floor: float = 1e-6
) -> float:
    error, size = (
        np.linalg.norm(values.reshape(len(values), -1), axis=1)
        for values in (found - expected, expected)
    )
    return float((error / np.maximum(size, floor)).max())
