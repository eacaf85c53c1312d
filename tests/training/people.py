import cv2
import numpy as np

from covidnets.imaging.phantom import draw_phantom


def person(seed):
    """Phantoms share one build, so each is bent a little to make it somebody else."""
    bends = np.random.default_rng(seed).normal(0, 8, (5, 5, 2)).astype(np.float32)
    grid = np.dstack(np.meshgrid(*[np.arange(512, dtype=np.float32)] * 2))
    grid += cv2.resize(bends, (512, 512), interpolation=cv2.INTER_CUBIC)
    return cv2.remap(
        draw_phantom(seed), grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
