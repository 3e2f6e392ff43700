"""A few voxels of each label, which stand for where it lies."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from monai_gen.utils.seeding import numpy_generator

_POINTS_PER_LABEL = 64


def label_points(label: np.ndarray, name: str = "") -> Tensor:
    """The same number of voxels from each label, as rows (label, x, y, z). ``name`` seeds their choice."""
    rng, rows = numpy_generator("points", name), []
    for value, box in enumerate(ndimage.find_objects(label), start=1):
        if box is not None:
            inside = label[box] == value
            ends = np.cumsum([np.count_nonzero(plane) for plane in inside])
            for number in rng.choice(ends[-1], _POINTS_PER_LABEL):
                x = ends.searchsorted(number, side="right")
                point = x, *divmod(np.flatnonzero(inside[x])[number - ends[x]], inside.shape[2])
                rows.append([value, *np.add(point, [axis.start for axis in box])])
    return torch.tensor(np.array(rows, dtype=np.int64).reshape(-1, 4))


def landmarks_of(points: Tensor, labels: Sequence[int], shape: Sequence[int]) -> Tensor:
    """(labels * points, 4): each point's position in the scan from -1 to 1, and a 1. An absent label has zeros."""
    landmarks = torch.zeros(len(labels), _POINTS_PER_LABEL, 4)
    for rows, label in zip(landmarks, labels, strict=True):
        if len(own := points[points[:, 0] == label, 1:]):
            rows[:, :3] = (own[torch.arange(_POINTS_PER_LABEL) % len(own)] + 0.5) / torch.tensor(shape) * 2 - 1
            rows[:, 3] = 1
    return landmarks.flatten(0, 1)
