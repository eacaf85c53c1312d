"""What the server and its callers say to each other. docs/serving.md describes it for others."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

SLICE_MODEL = "covidnets"
CANVAS_MODEL = "covidnets_canvas"
STUDY_MODEL = "covidnets_study"
MAX_BATCH = 64
MAX_MEMBERS = 8
MAX_STUDY_SLICES = 50_000
# A request parameter: answer a lone refused file with a row, as in a batch, not with an error.
REFUSAL_AS_ROW = "refusal_as_row"
UNKNOWN_MODEL = "this server does not hold the model that made the records"
HEALTHY = "healthy"
UNCERTAIN = "uncertain"
# Fills a refused row's numbers. Zero would read as a probability, and NaN is not JSON.
NO_VALUE = -1.0

Status = Literal["ok", "skipped", "error"]
Probability = Annotated[float, Meta(ge=0, le=1)]
Percent = Annotated[float, Meta(ge=0, le=100)]
# Top, left, height and width, in pixels.
Rectangle = tuple[int, int, int, int]


class Member(Struct, frozen=True):
    """One network of the ensemble."""

    name: str
    architecture: str
    weights_sha256: str


class ModelInfo(Struct, frozen=True):
    """Which weights, calibration and engine made an answer."""

    # The same on every replica that serves the same export, whatever its version number there.
    id: str
    version: int
    engine: str
    classes: tuple[str, ...]
    canvas: tuple[int, int]
    members: tuple[Member, ...]
    calibration_sha256: str | None


class SliceRecord(Struct, omit_defaults=True):
    """All that the server knows about one slice. The study model takes these back."""

    status: Status
    model: str
    reason: str | None = None
    label: str | None = None
    probabilities: dict[str, Probability] | None = None
    member_probabilities: tuple[tuple[Probability, ...], ...] = ()
    # The share of the lung that is opaque. None from a model without that output.
    opacity_percent: Percent | None = None
    # How far the slice lies from the validation slices; a typical one of those scores 1.
    novelty: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    # Aerated lung over the body's area. Not measured for callers who send canvases.
    lung: Probability = 1.0
    # The share of it on the side that has less. Slices that the screen skips have both too.
    balance: Probability | None = None
    study: str | None = None
    series: str | None = None
    position: Annotated[float, Meta(ge=-1e9, le=1e9)] | None = None
    thickness: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    # `crop` of the upright slice was scaled into `box` on the canvas.
    crop: Rectangle | None = None
    box: Rectangle | None = None


class Verdict(Struct, frozen=True):
    """The answer for one study. Slices are indices into the records that were sent."""

    label: str
    probabilities: dict[str, float]
    uncertain_because: tuple[str, ...]
    key_slices: tuple[int, ...]
    classified_slices: int
    calibrated: bool
    model: str
    # The opaque share of all the lung that was classified. None from a model without that output.
    opacity_percent: float | None = None
    # How much of the chest the classified slices stand for, gaps left out. None for pictures.
    length_mm: float | None = None
    # Whether they cover both whole lungs. Only then can the label be `healthy`.
    complete: bool = False
