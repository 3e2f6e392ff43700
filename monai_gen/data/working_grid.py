"""The grid that a model works on, and the way from a scan's own grid to it and back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nibabel import affines
from scipy import ndimage

from monai_gen.data.volume import Grid, Volume

# An axis whose voxels are this much longer than the others' is a stack's.
_THICK = 1.2
_AROUND = np.array(list(itertools.product((-1, 0, 1), repeat=3)))


@dataclass(frozen=True)
class WorkingGrid:
    """RAS order, in 2D with the slices along the last axis, and at ``spacing`` over the same field of view.

    Args:
        spacing: in mm for each spatial axis, so two in 2D, where slices are never mixed. None keeps each scan's own.
    """

    spacing: Sequence[float] | None = None
    spatial_dims: int = 3

    def axes(self, shape: Sequence[int], spacing: Sequence[float]) -> list[int]:
        """The RAS axes in working order. A stack runs along its single slice, its thick axis, or else upwards."""
        thickest = int(np.argmax(spacing))
        if self.spatial_dims == 3 or shape[2] == 1:
            last = 2
        elif 1 in shape:
            last = list(shape).index(1)
        else:
            last = thickest if spacing[thickest] > _THICK * np.median(spacing) else 2
        return [*(axis for axis in range(3) if axis != last), last]

    def of(self, shape: Sequence[int], affine: np.ndarray) -> Grid:
        """The working grid of a RAS one."""
        axes = self.axes(shape, affines.voxel_sizes(affine).tolist())
        own, affine = np.take(shape, axes), affine[:, [*axes, 3]]
        steps, spacing = np.ones(3), self.spacing or ()
        steps[: len(spacing)] = np.divide(spacing, affines.voxel_sizes(affine)[: len(spacing)])
        steps[np.isclose(steps, 1, rtol=1e-3)] = 1
        size = np.maximum(np.rint(own / steps), 1)
        centring = (own - 1 - steps * (size - 1)) / 2
        return tuple(size.astype(int).tolist()), affine @ affines.from_matvec(np.diag(steps), centring)

    def changes(self, ras: Volume) -> bool:
        return not ras.has_grid(*self.of(ras.shape, ras.affine))

    def working(self, volume: Volume) -> Volume:
        """A scan on its working grid, smoothed along the axes that get coarser so that nothing is aliased."""
        ras = volume.to_ras()
        return _interpolated(self._turned(ras), *self.of(ras.shape, ras.affine)) if self.changes(ras) else ras

    def working_label(self, label: Volume) -> Volume:
        """A label map on its working grid, by nearest neighbour. A piece that this would lose keeps one voxel."""
        ras = label.to_ras()
        return _every_piece_kept(self._turned(ras), *self.of(ras.shape, ras.affine)) if self.changes(ras) else ras

    def restored(self, array: np.ndarray, like: Volume) -> Volume:
        """An image on the working grid of ``like``, back on that volume's own grid."""
        ras = like.to_ras()
        turned, working = self._turned(ras), Volume(array, self.of(ras.shape, ras.affine)[1])
        array = _interpolated(working, turned.shape, turned.affine).array
        return like.from_ras(array.transpose(0, *1 + np.argsort(self.axes(ras.shape, ras.spacing))))

    def _turned(self, ras: Volume) -> Volume:
        axes = self.axes(ras.shape, ras.spacing)
        return Volume(ras.array.transpose(0, *np.add(axes, 1)), ras.affine[:, [*axes, 3]])


def _steps_and_offsets(volume: Volume, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where a parallel grid's voxels lie in the volume's."""
    matrix, offsets = affines.to_matvec(np.linalg.solve(volume.affine, affine).round(9))
    return matrix.diagonal(), offsets


def _interpolated(volume: Volume, shape: Sequence[int], affine: np.ndarray) -> Volume:
    """By cubic splines, within each channel's own range."""
    if volume.has_grid(shape, affine):
        return Volume(np.ascontiguousarray(volume.array), affine)
    steps, offsets = _steps_and_offsets(volume, affine)
    widths, result = np.sqrt(np.maximum(steps**2 - 1, 0)) / 2, np.empty((len(volume.array), *shape), np.float32)
    for channel, output in zip(volume.array, result, strict=True):
        smooth = ndimage.gaussian_filter(channel, widths, output=np.float32, mode="nearest")
        ndimage.affine_transform(smooth, steps, offsets, output=output, mode="nearest")
        output.clip(channel.min(), channel.max(), out=output)
    return Volume(result, affine)


def _every_piece_kept(label: Volume, shape: Sequence[int], affine: np.ndarray) -> Volume:
    steps, offsets = _steps_and_offsets(label, affine)
    sampled = [
        np.floor(np.arange(size) * step + offset + 0.5).astype(int).clip(0, length - 1)
        for size, step, offset, length in zip(shape, steps, offsets, label.shape, strict=True)
    ]
    result = label.array[0][np.ix_(*sampled)]
    lost, lone = [], np.zeros(shape, bool)
    for value, box in enumerate(ndimage.find_objects(label.array[0]) if steps.max() > 1 else (), start=1):
        if box is None:
            continue
        pieces, count = ndimage.label(label.array[0][box] == value, np.ones((3, 3, 3)))
        corner = np.array([axis.start for axis in box])
        inside = [
            np.flatnonzero((own >= axis.start) & (own < axis.stop)) for own, axis in zip(sampled, box, strict=True)
        ]
        left = pieces[np.ix_(*(own[at] - low for own, at, low in zip(sampled, inside, corner, strict=True)))]
        sizes = np.bincount(left.ravel(), minlength=count + 1)
        lone[np.ix_(*inside)] |= (sizes == 1)[left] & (left > 0)
        for number, piece in enumerate(ndimage.find_objects(pieces), start=1):
            if not sizes[number]:
                points = np.argwhere(pieces[piece] == number) + corner + [axis.start for axis in piece]
                middle = points[np.linalg.norm(points - points.mean(0), axis=1).argmin()]
                lost.append((value, (middle - offsets) / steps))
    for value, place in lost:
        # Never over another piece's only voxel, and along no axis that keeps its spacing.
        near = np.clip(np.rint(place).astype(int) + _AROUND * (steps > 1), 0, np.subtract(shape, 1))
        if len(free := near[~lone[*near.T] | (result[*near.T] == value)]):
            voxel = tuple(free[np.linalg.norm(free - place, axis=1).argmin()])
            result[voxel], lone[voxel] = value, True
    return Volume(result[None], affine)
