"""The README's picture: head-and-neck samples in three planes, through the jaw and the spinal cord.

python -m tests.benchmarks.neck_picture SAMPLES docs/images/neck.png
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from monai_gen.data import read_data_list

_CORD, _MANDIBLE = 2, 5
_WINDOW = (-400, 900)
_SIDE, _PIXELS_PER_MM = 192, 0.85


def planes(case):
    """Axial, coronal and sagittal tiles, each centred between the two organs."""
    scan = case.read_image()
    label, spacing = case.read_label(scan.shape, scan.affine).array[0], np.array(scan.spacing)
    cord, jaw = (np.argwhere(label == value) for value in (_CORD, _MANDIBLE))
    level = round(jaw[:, 2].mean())
    through = [*cord[np.abs(cord[:, 2] - level).argmin(), :2], level]
    middle = (through + jaw.mean(0)) / 2
    grey = (np.interp(scan.array[0], _WINDOW, (0, 255))).astype(np.uint8)
    for axis in (2, 1, 0):
        (x, y), (width, height) = np.delete(middle, axis), _SIDE / _PIXELS_PER_MM / np.delete(spacing, axis)
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        plane = Image.fromarray(grey.take(through[axis], axis).T.copy())
        tile = plane.transform((_SIDE, _SIDE), Image.Transform.EXTENT, box, Image.Resampling.BICUBIC)
        yield tile.transpose(Image.Transpose.FLIP_TOP_BOTTOM)


def has_both(case):
    scan = case.read_image()
    return {_CORD, _MANDIBLE} <= set(np.unique(case.read_label(scan.shape, scan.affine).array))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("samples")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    first = list(filter(has_both, read_data_list(options.samples).cases))[:4]
    strips = [np.hstack(list(planes(case))) for case in first]
    Image.fromarray(np.block([strips[:2], strips[2:]])).save(options.picture, optimize=True)
