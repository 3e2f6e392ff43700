"""Voxels on a grid in world space."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from nibabel import affines, orientations
from scipy import ndimage
from torch import Tensor

# A shape and its affine.
Grid = tuple[tuple[int, ...], np.ndarray]
_RAS = orientations.axcodes2ornt("RAS")


@dataclass(frozen=True)
class Volume:
    """Voxels with their place in the patient's space.

    Args:
        array: the values, as (channels, X, Y, Z). A picture has Z = 1.
        affine: the 4 x 4 matrix that takes voxel indices to RAS millimetres.

    Example::

        volume = Volume(np.zeros((1, 32, 32, 16)), np.diag([-1.0, -1.0, 2.5, 1.0]))
        volume.to_ras().spacing  # (1.0, 1.0, 2.5)
    """

    array: np.ndarray
    affine: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.array.shape[1:]))

    @property
    def spacing(self) -> tuple[float, ...]:
        # Headers store float32, so the same grid can differ in its last digits between files.
        return tuple(round(float(size), 5) for size in affines.voxel_sizes(self.affine))

    @property
    def ras_shape(self) -> tuple[int, ...]:
        """The shape after ``to_ras``, which is far slower."""
        axes = self.affine[:3, :3].nonzero()[1].tolist()
        if sorted(axes) != [0, 1, 2]:  # The grid is oblique.
            axes = orientations.io_orientation(self.affine)[:, 0].argsort()
        return tuple(map(self.shape.__getitem__, axes))

    def to_ras(self) -> Volume:
        """Flip and swap axes to the nearest RAS order. No voxel is interpolated."""
        change = orientations.io_orientation(self.affine)
        return Volume(_reorient(self.array, change), self.affine @ orientations.inv_ornt_aff(change, self.shape))

    def from_ras(self, array: np.ndarray) -> Volume:
        """Put an array laid out as ``self.to_ras()`` back on this volume's own grid."""
        return Volume(Volume(array, self.affine).oriented_like(self).array, self.affine)

    def oriented_like(self, other: Volume) -> Volume:
        """This RAS volume with its axes flipped and swapped as another's are."""
        change = orientations.ornt_transform(_RAS, orientations.io_orientation(other.affine))
        return Volume(_reorient(self.array, change), self.affine @ orientations.inv_ornt_aff(change, self.shape))

    def has_grid(self, shape: Sequence[int], affine: np.ndarray) -> bool:
        """Whether the two grids' corners lie within a hundredth of a voxel of each other."""
        corners = np.array(list(itertools.product(*[(0, size - 1) for size in shape])))
        moved = affines.apply_affine(np.linalg.solve(self.affine, affine), corners)
        return self.shape == tuple(shape) and bool(np.abs(moved - corners).max() < 0.01)

    def resampled(self, shape: Sequence[int], affine: np.ndarray, *, linear: bool = False) -> Volume:
        """Values on another grid: the nearest, and 0 outside this grid, or else ``linear``, and the edge's outside."""
        order, mode = (1, "nearest") if linear else (0, "grid-constant")
        matrix = np.linalg.solve(self.affine, affine)
        channels = [
            ndimage.affine_transform(channel, matrix, output_shape=tuple(shape), order=order, mode=mode)
            for channel in self.array
        ]
        return Volume(np.stack(channels), affine)


def _reorient(array: np.ndarray, change: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray([orientations.apply_orientation(channel, change) for channel in array])


def mean_and_deviation(volumes: Iterator[Volume]) -> tuple[Volume, Volume]:
    """Voxel by voxel, of two or more volumes on one grid, which are held one at a time."""
    first, count = next(volumes), 1
    total, squares = np.zeros((2, *first.array.shape))
    for volume in volumes:
        difference = volume.array - first.array
        total, squares, count = total + difference, squares + difference**2, count + 1
    mean, variance = first.array + total / count, (squares - total**2 / count).clip(0) / (count - 1)
    return Volume(mean.astype(np.float32), first.affine), Volume((variance**0.5).astype(np.float32), first.affine)


def share_inside(shape: Sequence[int], affine: np.ndarray, other: Sequence[int], other_affine: np.ndarray) -> float:
    """The share of the first grid's volume that the other grid covers, estimated on 20**3 points."""
    axes = [(np.arange(20) + 0.5) / 20 * size - 0.5 for size in shape]
    points = np.stack(np.meshgrid(*axes), axis=-1)
    moved = affines.apply_affine(np.linalg.solve(other_affine, affine), points)
    return float(((moved >= -0.5) & (moved <= np.array(other) - 0.5)).all(axis=-1).mean())


def round_up(shape: Sequence[int], multiple: int | Sequence[int]) -> tuple[int, ...]:
    return tuple((-(-np.asarray(shape) // multiple) * multiple).tolist())


def pad_to(tensor: Tensor, shape: Sequence[int], *, repeat_edge: bool = True) -> Tensor:
    """Extend the last axes at their far ends, with the edge's values or with zeros."""
    for axis, size in enumerate(shape, start=-len(shape)):
        if size > tensor.shape[axis]:
            if repeat_edge:
                # F.pad cannot replicate every integer type.
                index = torch.arange(size, device=tensor.device).clamp(max=tensor.shape[axis] - 1)
                tensor = tensor.index_select(axis, index)
            else:
                tensor = F.pad(tensor, [0, 0] * (-axis - 1) + [0, size - tensor.shape[axis]])
    return tensor


def crop_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo ``pad_to``."""
    return tensor[..., : shape[0], : shape[1], : shape[2]]


def present_labels(array: np.ndarray) -> list[int]:
    # Labels come in long runs, so only the start of each is counted.
    values = array.ravel("K")
    starts = np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])
    return np.bincount(starts).nonzero()[0].tolist()


def centred_affine(shape: Sequence[int], spacing: Sequence[float]) -> np.ndarray:
    """A RAS grid around the origin."""
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -np.multiply(np.subtract(shape, 1), spacing) / 2
    return affine
