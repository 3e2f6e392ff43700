"""Between the data's stacks, (C, X, Y, Z), and the slices, (C, X, Y), that 2D networks take."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Of the slices that go through a network in one call, outside training: eight of 256 x 256.
_PIXELS_TOGETHER = 2**19


def along_axes(value: int, spatial_dims: int) -> tuple[int, ...]:
    """A network's stride or compression along X, Y and Z. A 2D network leaves Z as it is."""
    return (value,) * spatial_dims + (1,) * (3 - spatial_dims)


def as_slices(stacks: Tensor) -> Tensor:
    """(B, C, X, Y, Z) as (B * Z, C, X, Y)."""
    return stacks.movedim(-1, 1).flatten(0, 1)


def as_stacks(slices: Tensor, count: int = 1) -> Tensor:
    """Undo ``as_slices`` of this many stacks."""
    return slices.unflatten(0, (count, -1)).movedim(1, -1)


def slices_together(size: Sequence[int]) -> int:
    """How many slices of this image size share a call. Free memory plays no part, so results repeat."""
    return max(_PIXELS_TOGETHER // (size[0] * size[1]), 1)


def slice_places(count: int) -> Tensor:
    """Where the middle of each slice lies in its stack, from 0 to 1."""
    return (torch.arange(count) + 0.5) / count
