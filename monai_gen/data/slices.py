"""Between the data's stacks, (C, X, Y, Z), and the slices, (C, X, Y), that 2D networks take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Of the slices that go through a network in one call, outside training: eight of 256 x 256.
_PIXELS_TOGETHER = 2**19


# Image voxels for each latent voxel: along every axis, or where they differ, along each.
Factor = int | Sequence[int]


def along_axes(value: Factor, spatial_dims: int) -> tuple[int, ...]:
    """A network's stride or compression along X, Y and Z. A 2D network leaves Z as it is."""
    return (*(value if isinstance(value, Sequence) else [value] * spatial_dims), *[1] * (3 - spatial_dims))


def as_slices(stacks: Tensor) -> Tensor:
    """(B, C, X, Y, Z) as (B * Z, C, X, Y)."""
    return stacks.movedim(-1, 1).flatten(0, 1)


def as_stacks(slices: Tensor, count: int = 1) -> Tensor:
    """Undo ``as_slices`` of this many stacks."""
    return slices.unflatten(0, (count, -1)).movedim(1, -1)


def slices_together(size: Sequence[int]) -> int:
    """How many slices of this image size share a call. Free memory plays no part, so results repeat."""
    return max(_PIXELS_TOGETHER // (size[0] * size[1]), 1)


def latent_positions(start: Sequence[int], size: Sequence[int], shape: Sequence[int], factors: Any) -> Tensor:
    """(3, x, y, z): where each latent voxel of a box lies in its scan, from -1 to 1. Arguments are in image voxels."""
    axes = [
        (low + factor * (torch.arange(length // factor) + 0.5)) / extent * 2 - 1
        for low, length, extent, factor in zip(start, size, shape, map(int, factors), strict=True)
    ]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def slice_places(count: int) -> Tensor:
    """Where the middle of each slice lies in its stack, from 0 to 1."""
    return (torch.arange(count) + 0.5) / count
