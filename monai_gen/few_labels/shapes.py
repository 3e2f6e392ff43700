"""New shapes from a label map."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import fft, ndimage

from monai_gen.segmentation.warp import labels_at, values_at

# Along each axis of the labels' box.
_CONTROL_POINTS = 4
# A large change of size is made in so many small ones, each of which follows the labels as they then lie.
_STEPS = 4
# A label is enclosed by another that takes this share of its rim. A guessed wall has gaps.
_ENCLOSED = 0.75


def filled_in(label: np.ndarray, axes: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """An (X, Y, Z) label map in which each label that another encloses gives way to it, by a random depth.

    So a cavity closes, or a lesion shrinks, first where it is narrowest. Only ``axes`` count for rims and depths.
    """
    result, counted = label.copy(), np.isin(range(3), axes)
    for own, tight in enumerate(ndimage.find_objects(label), 1):
        if tight is None:
            continue
        box = tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in tight)
        inside = label[box] == own
        depth = ndimage.distance_transform_edt(inside, np.where(counted, 1, max(inside.shape)))
        rim = ndimage.binary_dilation(inside, np.ones(np.where(counted, 3, 1))) & ~inside
        around = np.bincount(label[box][rim], minlength=1)
        if (wall := around.argmax()) and around[wall] >= _ENCLOSED * around.sum():
            result[box][inside & (depth < rng.random() * depth.max())] = wall
    return result


def deformed(
    label: np.ndarray, share: float, axes: Sequence[int], rng: np.random.Generator, *, swelling: float = 1.0
) -> np.ndarray:
    """An (X, Y, Z) label map, bent smoothly along ``axes`` by about ``share`` of its labels' extent.

    Each label's volume also changes by a factor of up to ``swelling`` either way, and then all together are brought
    back to about their old volume.
    """
    if not (boxes := ndimage.find_objects((label > 0).view(np.uint8))):
        return label
    extent = np.array([axis.stop - axis.start for axis in boxes[0]])
    margins = np.ceil((3 * share + np.log(swelling) / 2) * extent).astype(int) * np.isin(range(3), axes)
    box = tuple(slice(max(own.start - more, 0), own.stop + more) for own, more in zip(boxes[0], margins, strict=True))
    result, moves = label.copy(), np.zeros((3, *label[box].shape), np.float32)
    for axis in axes:
        coarse = rng.normal(0, share * extent[axis], [_CONTROL_POINTS if own in axes else 2 for own in range(3)])
        moves[axis] = ndimage.zoom(coarse, np.divide(moves.shape[1:], coarse.shape), np.float32, mode="nearest")
    if swelling > 1:
        volumes = np.bincount(label[box].ravel())[1:]
        factors = swelling ** rng.uniform(-1, 1, len(volumes))
        moves = swollen(label[box], moves, np.r_[1, factors / np.average(factors, weights=volumes)], axes)
    result[box] = moved(label[box], moves)
    return result


def swollen(label: np.ndarray, moves: np.ndarray, factors: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """``moves``, followed by those that multiply the volume of label n by ``factors[n]``.

    The flow is that of a fluid with sources in the labels. Nothing else is squeezed, so a wall thickens as its cavity
    shrinks, and what touched still does.
    """
    by_axis = (2 * np.pi * fft.fftfreq(length) * (axis in axes) for axis, length in enumerate(label.shape))
    waves = [own.astype(np.float32) for own in np.meshgrid(*by_axis, indexing="ij", sparse=True)]
    squared = np.square(np.broadcast_arrays(*waves)).sum(0)
    # Poisson's equation, with a blur that keeps the labels' edges from ringing.
    solver = np.exp(-squared) / np.where(squared, squared, np.inf)
    rates = (np.log(factors) / _STEPS).astype(np.float32)
    for _ in range(_STEPS):
        potential = solver * fft.fftn(rates[moved(label, moves)], axes=axes)
        step = np.zeros_like(moves)
        step[list(axes)] = [fft.ifftn(1j * waves[axis] * potential, axes=axes).real for axis in axes]
        moves = step + values_at(torch.from_numpy(moves), _offsets(step)).numpy()
    return moves


def moved(label: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Each voxel reads the label map ``moves`` (3, X, Y, Z) away, or at its edge."""
    return labels_at(torch.from_numpy(label.astype(np.float32))[None], _offsets(moves))[0].numpy().astype(label.dtype)


def _offsets(moves: np.ndarray) -> torch.Tensor:
    last = np.array(moves.shape[1:], np.float32).reshape(3, 1, 1, 1) - 1
    return torch.from_numpy((np.indices(moves.shape[1:], np.float32) + moves).clip(0, last) - last / 2)
