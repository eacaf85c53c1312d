"""A synthetic axial chest slice, drawn by code. It shows no real patient."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from covidnets.imaging.canvas import Grey
from covidnets.scans.slices import Values, lung_window

_SIDE = 512
_AIR, _LUNG, _FAT, _MUSCLE, _BLOOD, _MARROW, _BONE = -1000, -850, -100, 45, 55, 220, 650

# Shapes are placed in units of half the picture, with y growing towards the patient's back.
_X = np.linspace(-1, 1, _SIDE, dtype=np.float32)[None, :]
_Y = _X.T


def draw_phantom(seed: int = 0) -> Grey:
    """An uncropped 512x512 slice in the lung window. Odd seeds have opacities."""
    return lung_window(draw_hounsfield(seed))


def draw_hounsfield(seed: int = 0) -> NDArray[np.int16]:
    random = np.random.default_rng(seed)
    width, depth = random.uniform(0.64, 0.72), random.uniform(0.44, 0.52)
    chest = (np.abs(_X / width) ** 2.4 + np.abs(_Y / depth) ** 2.4) ** (1 / 2.4)
    chest += 0.012 * _clouds(random, 7)
    image = np.full((_SIDE, _SIDE), _AIR, np.float32)
    image[np.abs(_Y - (0.86 - 0.16 * _X**2)) < 0.008] = 150  # the table
    image[chest < random.uniform(1.27, 1.34)] = _FAT
    image[chest < 1.17] = _MUSCLE
    image[chest < 1] = _FAT / 2
    for angle in np.radians([-52, -22, 6, 32, 56]):
        for side in (-1, 1):
            rib = 1.06 / (np.cos(angle) ** 2.4 + abs(np.sin(angle)) ** 2.4) ** (1 / 2.4)
            x, y = side * rib * width * np.cos(angle), rib * depth * np.sin(angle)
            image[_oval(x, y, 0.028, 0.028)] = _BONE

    spine = 0.66 * depth
    heart = _oval(0.06, -0.36 * depth, random.uniform(0.22, 0.28), 0.5 * depth)
    aorta = _oval(0.11, 0.36 * depth, 0.055, 0.055)
    midline = np.abs(_X) < 0.035 + 0.09 * np.exp(-((_Y / depth - 0.35) ** 2) * 2)
    lungs = (chest < 1) & ~_rounded(heart | aorta | midline | _oval(0, spine, 0.11, 0.13))
    lung = _LUNG + 35 * _Y / depth + 10 * _clouds(random, 60)
    if seed % 2:
        patches = np.clip(_clouds(random, 14) + 3 * (chest - 0.85) + _Y, 0, 1)
        lung += patches * (420 + 70 * _clouds(random, 110))
    lung += (_BLOOD - lung) * _vessels(random)
    image[lungs] = lung[lungs]

    image[(heart & (chest < 1)) | aorta] = _BLOOD
    image[_oval(0, spine, 0.085, 0.075) | _oval(0, spine + 0.17, 0.02, 0.08)] = _BONE
    image[_oval(0, spine, 0.07, 0.06) | _oval(0, -1.08 * depth, 0.06, 0.022)] = _MARROW
    image[_oval(0, spine + 0.115, 0.034, 0.03)] = 20
    image[_oval(-0.09, 0.05, 0.028, 0.022) | _oval(0.1, 0.07, 0.026, 0.02)] = _AIR  # bronchi
    for axis in (0, 1):  # the scanner's blur
        image = (np.roll(image, 1, axis) + 2 * image + np.roll(image, -1, axis)) / 4
    image += 14 * random.standard_normal(image.shape, np.float32)
    return np.rint(image).clip(-1024, 3071).astype(np.int16)


def _oval(x: float, y: float, half_width: float, half_height: float) -> Values:
    inside: Values = ((_X - x) / half_width) ** 2 < 1 - ((_Y - y) / half_height) ** 2
    return inside


def _rounded(mask: Values) -> Values:
    blurred = Image.fromarray(mask.astype(np.uint8) * 255).filter(ImageFilter.BoxBlur(7))
    return np.asarray(blurred) > 110


def _clouds(random: np.random.Generator, cells: int) -> Values:
    coarse = Image.fromarray(random.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))


def _vessels(random: np.random.Generator) -> Values:
    """How much of each pixel is blood: trees from each hilum, and vessels seen end on."""
    picture = Image.new("L", (_SIDE, _SIDE))
    draw = ImageDraw.Draw(picture)
    branches = [
        (_SIDE / 2 + side * 34, _SIDE / 2 + 10, np.pi / 2 - side * angle, 6.0)
        for side in (-1, 1)
        for angle in (0.6, 1.2, 1.8, 2.4)
    ]
    while branches:
        x, y, angle, calibre = branches.pop()
        length = random.uniform(14, 32)
        end = x + length * np.cos(angle), y + length * np.sin(angle)
        if calibre > 4 or random.random() < 0.55:  # The others run outside this slice.
            draw.line((x, y, *end), int(min(255, 70 * calibre)), round(calibre))
        if calibre > 1.3:
            for turn in (-1, 1):
                heading = angle + turn * random.uniform(0.15, 0.6)
                branches.append((*end, heading, calibre * random.uniform(0.5, 0.75)))
    for x, y in random.uniform(0, _SIDE, (900, 2)):
        radius = min(2.6, 0.5 + random.exponential(0.6))
        draw.circle((x, y), radius, int(min(255, 95 * radius)))
    return np.asarray(picture.filter(ImageFilter.GaussianBlur(0.7)), np.float32) / 255
