"""Checks for a model that has learnt the scanner or the screenshot tool instead of the disease."""

import io
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covidnets.imaging.canvas import Grey
from covidnets.scans.slices import hounsfield_of

Image32 = NDArray[np.float32]
_NEIGHBOURS = 25
# In grey levels, at a scanner's own resolution, where both lungs are about this wide.
_THIN_SLICE_NOISE, _CHEST_PIXELS = 24, 350


def _blurred(image: Image32, sigma: float) -> Image32:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.float32)


def _noisy(image: Image32) -> Image32:
    # Reconstruction gives CT noise a grain. Eight grey levels are 50 HU in a lung window.
    grain = _blurred(np.random.default_rng(0).standard_normal(image.shape, np.float32), 0.7)
    return np.asarray(image + 8 * grain / grain.std())


def _sharpened(image: Image32) -> Image32:
    return 2 * image - _blurred(image, 1)


def _with_lung_kernel(image: Image32) -> Image32:
    """Like a thin, sharp reconstruction. A shrunken picture has averaged some of its noise away."""
    strength = _THIN_SLICE_NOISE * min(1, image.shape[1] / _CHEST_PIXELS)
    noise = np.random.default_rng(0).standard_normal(image.shape, np.float32)
    return _sharpened(image) + strength * noise


def _rescaled(image: Image32) -> Image32:
    size = [max(1, round(side * 0.7)) for side in image.shape[::-1]]
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.float32)


def _compressed(image: Image32) -> Image32:
    buffer = io.BytesIO()
    Image.fromarray(image.astype(np.uint8)).save(buffer, "JPEG", quality=60)
    return np.asarray(Image.open(buffer), np.float32)


def _rewindowed(image: Image32, level: float, width: float) -> Image32:
    return ((hounsfield_of(image) - level) / width + 0.5) * 255


PERTURBATIONS: dict[str, Callable[[Image32], Image32]] = {
    "blur, sigma 0.8": lambda image: _blurred(image, 0.8),
    "sharpening, amount 1": _sharpened,
    "noise, 8 grey levels": _noisy,
    "sharp kernel, noise of 24 grey levels": _with_lung_kernel,
    "rescaling to 70%": _rescaled,
    "JPEG, quality 60": _compressed,
    "window 100 HU lower": lambda image: _rewindowed(image, -700, 1600),
    "window 100 HU higher": lambda image: _rewindowed(image, -500, 1600),
    "narrow window, -700/1000": lambda image: _rewindowed(image, -700, 1000),
    "wide window, -400/2000": lambda image: _rewindowed(image, -400, 2000),
}


def perturbed_file(grey: Grey, change: Callable[[Image32], Image32]) -> bytes:
    buffer = io.BytesIO()
    changed = change(grey.astype(np.float32)).round().clip(0, 255).astype(np.uint8)
    Image.fromarray(changed).save(buffer, "BMP")
    return buffer.getvalue()


def guess_from_size(
    sizes: NDArray[np.int64], labels: NDArray[np.int64], people: NDArray[np.str_], asked: int
) -> NDArray[np.int64]:
    """For the first `asked` slices, the commonest label among slices of the most similar size.

    The votes come from the remaining slices or, if there are none, from other people's.
    """
    voters = np.arange(asked if asked < len(sizes) else 0, len(sizes))
    guesses = []
    for size, person in zip(sizes[:asked], people[:asked], strict=True):
        others = voters[people[voters] != person]
        distances = np.square(sizes[others] - size).sum(1)
        # Ties all vote: scanner slices share one size, and folder order must not decide.
        limit = np.sort(distances)[:_NEIGHBOURS].max(initial=0)
        guesses.append(np.bincount(labels[others[distances <= limit]], minlength=1).argmax())
    return np.array(guesses)
