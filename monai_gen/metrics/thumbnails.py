"""Small versions of scans of any size and spacing, for comparing them with each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from monai_gen.metrics.registration import along_axes, band, blurred

_THUMBNAIL_SIDE, _SKETCH_SIDE, _LONGEST_SIDE = 64, 16, 256
_USUAL_VOXELS = {2: 96**2, 3: 64**3}
_MOST_LABELS, _MASK_MARGIN = 32, 5


@dataclass(frozen=True)
class CommonGrid:
    """A small grid on which scans of any size and spacing are compared, centre on centre.

    With ``spatial_dims=2``, a thumbnail keeps every slice of its stack.
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    spatial_dims: int = 3

    @classmethod
    def around(
        cls, shapes: Sequence[Sequence[int]], spacings: Sequence[Sequence[float]], spatial_dims: int = 3
    ) -> "CommonGrid":
        """The median field of view, at the median spacing or as much coarser as 64 voxels an axis need."""
        extent = np.median(np.multiply(shapes, spacings), axis=0)
        spacing = np.maximum(np.median(spacings, axis=0), extent / _THUMBNAIL_SIDE)
        shape = np.rint(extent / spacing).clip(1).astype(int)
        return cls(tuple(shape.tolist()), tuple(spacing.round(4).tolist()), spatial_dims)

    def thumbnail(self, image: Tensor, spacing: Sequence[float]) -> Tensor:
        """An (X, Y, Z) RAS image on this grid, with NaN where it has no voxels."""
        size = [max(round(n * own / new), 1) for n, own, new in zip(image.shape, spacing, self.spacing, strict=True)]
        shape = list(self.shape)
        if self.spatial_dims == 2:
            size[2] = shape[2] = image.shape[2]
        image = image.float().cpu()[None, None]
        x, y, z = map(min, size, image.shape[2:])
        image = F.adaptive_avg_pool3d(image, (x, y, z))
        image = F.interpolate(image, size, mode="trilinear")[0, 0]
        spare = [wanted - own for wanted, own in zip(shape, size, strict=True)]
        return F.pad(image, [side for n in reversed(spare) for side in (n // 2, n - n // 2)], value=math.nan)

    def evened(self, thumbnail: Tensor) -> Tensor:
        """With this grid's number of slices, taken evenly from a stack."""
        return thumbnail[..., ((torch.arange(self.shape[2]) + 0.5) * thumbnail.shape[2] / self.shape[2]).long()]


def sketch(thumbnail: Tensor) -> Tensor:
    """A unit vector of at most 16**3 numbers that stands for a thumbnail on a ``CommonGrid``."""
    detail = band(thumbnail.nan_to_num()[None], thumbnail.isfinite(), (0.8, 4))
    return F.normalize(F.avg_pool3d(detail, [math.ceil(n / _SKETCH_SIDE) for n in thumbnail.shape]).flatten(), dim=0)


@dataclass(frozen=True)
class Resolution:
    """Thumbnails that are never cropped, in cubes of ``side`` mm. With ``spatial_dims=2``, a stack keeps its slices."""

    side: float
    spatial_dims: int = 3

    @classmethod
    def of(cls, shapes: Sequence[Sequence[int]], spacings: Sequence[Sequence[float]], dims: int = 3) -> "Resolution":
        """Cubes as large as the scans' voxels, or as gives the mean scan 64**3 of them, or in 2D 96**2 a slice."""
        voxels = np.array(spacings)[:, :dims].prod(1)
        size = np.mean(np.array(shapes)[:, :dims].prod(1) * voxels)
        return cls(float(f"{max(np.median(voxels), size / _USUAL_VOXELS[dims]) ** (1 / dims):.5g}"), dims)

    def _averages(self, shape: Sequence[int], spacing: Sequence[float]) -> list[Tensor]:
        """For each axis, how much of each old voxel lies under each new one, which is taken to be at least as wide."""
        matrices = []
        for size, own in zip(shape[: self.spatial_dims], spacing, strict=False):
            step = max(self.side / own, size / _LONGEST_SIDE)
            count = max(round(size / step), 1)
            centres = (torch.arange(count) - (count - 1) / 2) * step + (size - 1) / 2
            matrices.append(((max(step, 1) + 1) / 2 - (torch.arange(size)[:, None] - centres).abs()).clamp(0, 1))
        return matrices

    def thumbnail(self, image: Tensor, spacing: Sequence[float]) -> Tensor:
        """Of an (X, Y, Z) image."""
        matrices = [own / own.sum(0) for own in self._averages(image.shape, spacing)]
        return along_axes(image.cpu().float().nan_to_num(), matrices).contiguous()

    def label_thumbnails(self, label: Tensor, spacing: Sequence[float]) -> list[Tensor]:
        """For each of a mask's largest labels, the share of each voxel that it fills."""
        matrices = self._averages(label.shape, spacing)
        # Three points along each side of a new voxel are enough, and far faster for a large mask.
        strides = [max(own.shape[0] // own.shape[1] // 3, 1) for own in matrices]
        label = label[tuple(slice(n // 2, None, n) for n in strides)].int()
        matrices = [F.normalize(own[n // 2 :: n], 1, 0) for own, n in zip(matrices, strides, strict=True)]
        counts = torch.bincount(label.flatten())
        largest = counts.argsort(descending=True)[:_MOST_LABELS].tolist()
        return [along_axes((label == value).float(), matrices) for value in largest if value and counts[value]]

    def mask_thumbnail(self, label: Tensor, spacing: Sequence[float]) -> Tensor:
        """The surroundings of a mask's labels as an image, whatever their ids: 1 within each, and less between two."""
        margins = [math.ceil(_MASK_MARGIN * self.side / own) for own in spacing[: self.spatial_dims]] + [0]
        box = [slice(max(own.start - n, 0), own.stop + n) for own, n in zip(labelled_box(label), margins, strict=False)]
        shares = self.label_thumbnails(label[tuple(box)], spacing) or [torch.zeros(1, 1, 1)]
        return blurred(torch.stack(shares), 0.5, self.spatial_dims).square().sum(0).contiguous()


def labelled_box(label: Tensor) -> tuple[slice, ...]:
    """The bounds of a mask's labels. An empty mask gives its first voxel."""
    return (ndimage.find_objects((label.numpy() > 0).view(np.uint8)) or [(slice(0, 1),) * 3])[0]
