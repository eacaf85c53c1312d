"""The usual way from a DICOM file to a cropped slice."""

import io

import numpy as np
import pydicom
from scipy import ndimage

from covidnets.imaging.canvas import PADDING, CanvasSize

SIZE = CanvasSize()


def with_pydicom_and_scipy(data):
    """The usual recipe: threshold, drop the air that touches the border, crop, window, zoom."""
    dataset = pydicom.dcmread(io.BytesIO(data))
    hounsfield = dataset.pixel_array.astype(np.float32) * float(dataset.RescaleSlope)
    hounsfield += float(dataset.RescaleIntercept)
    labels, _ = ndimage.label(hounsfield < -320)
    sizes = np.bincount(labels.ravel())
    sizes[np.r_[0, labels[0], labels[-1], labels[:, 0], labels[:, -1]]] = 0
    (box,) = ndimage.find_objects((sizes > 500)[labels].view(np.uint8))
    crop = hounsfield[tuple(slice(max(0, side.start - 12), side.stop + 12) for side in box)]
    grey = np.clip((crop + 1400) * (255 / 1600), 0, 255)
    grey = ndimage.zoom(grey, min(SIZE.height / len(grey), SIZE.width / grey.shape[1]), order=1)
    canvas = np.full((SIZE.height, SIZE.width), PADDING, np.uint8)
    top, left = (np.array(canvas.shape) - grey.shape) // 2
    canvas[top : top + grey.shape[0], left : left + grey.shape[1]] = grey
    return canvas
