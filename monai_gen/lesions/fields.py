"""Smooth fields over voxels, and the regression that weighs them."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, special

from monai_gen.data.labels.lesions import Box

_NEWTON_STEPS = 12
_MOST_ROWS = 4000


def blurred(values: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Along the last three axes, with ``widths`` in voxels."""
    own = [0] * (values.ndim - 3) + [width if width > 0.25 else 0 for width in widths]
    return ndimage.gaussian_filter(values.astype(np.float32), own, mode="nearest", truncate=3)


def local_mean(values: np.ndarray, known: np.ndarray, widths: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
    """Of the ``known`` voxels alone. Where none is near, it is ``otherwise``."""
    return (blurred(values * known, widths) + 1e-4 * otherwise) / (blurred(known, widths) + 1e-4)


def enlarged(values: np.ndarray, steps: np.ndarray, first: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A field that is known at every ``steps``-th voxel, for ``shape`` voxels from ``first`` on."""
    for axis, (step, start, size) in enumerate(zip(steps, first, shape, strict=True)):
        places = ((start + np.arange(size)) / step).clip(0, values.shape[axis] - 1)
        low = values.take(places.astype(int), axis)
        if step > 1:
            shares = (places % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis))
            low += shares * (values.take(np.ceil(places).astype(int), axis) - low)
        values = low
    return values


def smooth_noise(shape: Sequence[int], widths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With a deviation of 1. Wide noise is drawn on a coarser grid, which is far cheaper."""
    steps = np.maximum(widths // 1.5, 1).astype(int)
    white = rng.standard_normal(tuple(shape // steps + 2), np.float32)
    field = enlarged(ndimage.gaussian_filter(white, widths / steps, mode="wrap"), steps, np.zeros(3), shape)
    return (field - field.mean()) / (field.std() + 1e-12)


def distance_to(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """In the units of ``spacing``. It is infinite if the mask is empty."""
    if not mask.any():
        return np.full(mask.shape, np.inf, np.float32)
    return ndimage.distance_transform_edt(~mask, spacing).astype(np.float32)


def box_around(mask: np.ndarray, margin: np.ndarray | int = 0) -> Box:
    (box,) = ndimage.find_objects(mask.view(np.uint8))
    return widened(box, margin, mask.shape)


def widened(box: Box, margin: np.ndarray | int, shape: Sequence[int]) -> Box:
    sides = zip(box, np.broadcast_to(margin, 3).tolist(), shape, strict=True)
    return tuple(slice(max(axis.start - more, 0), min(axis.stop + more, size)) for axis, more, size in sides)


def some_rows(rows: np.ndarray, count: int = _MOST_ROWS) -> np.ndarray:
    """At most ``count`` of them, and the same ones for any array of this length."""
    return rows if len(rows) <= count else rows[np.random.default_rng(0).choice(len(rows), count, replace=False)]


def log_odds(inside: np.ndarray, outside: np.ndarray, ridge: float = 1e-3) -> tuple[np.ndarray, float]:
    """The weights and offset of a logistic regression between two sets of rows, which count equally."""
    if not (len(inside) and len(outside)):
        return np.zeros(inside.shape[1]), 0.0
    rows = np.concatenate([inside, outside]).astype(float)
    sizes = len(inside), len(outside)
    target, shares = np.repeat([1, 0], sizes), np.repeat(0.5 / np.array(sizes), sizes)
    middle = rows.mean(0)
    rows = np.column_stack([rows - middle, np.ones(len(rows))])
    weights = np.zeros(rows.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = special.expit(rows @ weights)
        curvature = (rows.T * shares * chance * (1 - chance)) @ rows + ridge * np.eye(len(weights))
        weights -= np.linalg.solve(curvature, rows.T @ (shares * (chance - target)) + ridge * weights)
    return weights[:-1], float(weights[-1] - middle @ weights[:-1])
