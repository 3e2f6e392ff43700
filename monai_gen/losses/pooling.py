"""Pooling to a given grid, with the windows of PyTorch's adaptive pooling, whose 3D kernels Apple's GPUs lack."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def _pooled(values: Tensor, shape: Sequence[int], reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    for axis, count in enumerate(shape, start=2):
        size = values.shape[axis]
        if size % count == 0:
            values = reduce(values.unflatten(axis, (count, -1)), axis + 1)
        else:
            windows = [(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]
            values = torch.stack([reduce(values.narrow(axis, low, high - low), axis) for low, high in windows], axis)
    return values


def max_pooled(values: Tensor, shape: Sequence[int]) -> Tensor:
    """``F.adaptive_max_pool3d`` of (B, C, X, Y, Z) values, which may be boolean."""
    return _pooled(values, shape, torch.any if values.dtype == torch.bool else torch.amax)


def mean_pooled(values: Tensor, shape: Sequence[int]) -> Tensor:
    """``F.adaptive_avg_pool3d``. A CPU keeps that kernel, and with it the rounding of stored runs."""
    return F.adaptive_avg_pool3d(values, tuple(shape)) if values.is_cpu else _pooled(values, shape, torch.mean)  # type: ignore[arg-type]


def dilated(mask: Tensor) -> Tensor:
    """A boolean (B, C, ...) mask with each voxel's neighbours, diagonal ones too."""
    for axis in range(2, mask.ndim):
        grown, length = mask.clone(), mask.shape[axis] - 1
        for start in (0, 1):
            grown.narrow(axis, start, length).logical_or_(mask.narrow(axis, 1 - start, length))
        mask = grown
    return mask
