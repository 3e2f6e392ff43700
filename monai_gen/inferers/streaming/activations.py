"""Whole-volume activations, in host memory or on disk, read and written as slabs of (planes, Y, Z, channels)."""

import math
from collections.abc import Sequence
from typing import IO

import torch
from torch import Tensor

# About what stays in a CPU's cache between two operations.
CACHED_VALUES = 2**19


class Activation:
    """An activation in memory. It sums its channels as it is written, for the GroupNorm that reads it."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, values: Tensor | None = None) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._values = values
        self._moments: list[Tensor] = []

    def read(self, start: int, stop: int) -> Tensor:
        """The caller must not change what it is given."""
        assert self._values is not None
        return self._values[start:stop]

    def write(self, start: int, slab: Tensor) -> None:
        if self._values is None:
            self._values = torch.empty(self.shape, dtype=self.dtype)
        self._values[start : start + len(slab)] = slab

    def reused(self) -> "Activation":
        """The same storage, to be written over with new statistics, as a residual block's output replaces its input."""
        self._moments = []
        return self

    def measure(self, slab: Tensor) -> None:
        """Record each plane's mean and variance by channel, so that the totals do not depend on the slab size."""
        for plane in slab.flatten(1, 2):
            # Centring on a sample of the plane keeps the float32 sums accurate whatever the mean.
            pivot = plane[:: max(len(plane) // 61, 1)].float().mean(0)
            total = squares = torch.zeros_like(pivot)
            for rows in plane.split(CACHED_VALUES // len(pivot)):
                centred = rows - pivot
                total, squares = total + centred.sum(0), squares + centred.square_().sum(0)
            self._moments.append(torch.stack([pivot, total / len(plane), squares / len(plane)]))

    def group_statistics(self, groups: int) -> tuple[Tensor, Tensor]:
        """The mean and variance of each channel's group over the whole volume, in float64."""
        pivot, offset, square = torch.stack(self._moments, dim=1).double().unflatten(2, (groups, -1))
        means = pivot + offset
        mean = means.mean((0, 2), keepdim=True)
        variance = (square - offset.square() + (means - mean).square()).mean((0, 2))
        return mean.flatten().repeat_interleave(means.shape[2]), variance.repeat_interleave(means.shape[2])


class SpilledActivation(Activation):
    """An activation that is written to an open scratch file, from its start."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, file: IO[bytes]) -> None:
        super().__init__(shape, dtype)
        self._file = file
        self._plane_bytes = math.prod(self.shape[1:]) * dtype.itemsize

    def read(self, start: int, stop: int) -> Tensor:
        slab = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype)
        self._file.seek(start * self._plane_bytes)
        self._file.readinto(slab.view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return slab

    def write(self, start: int, slab: Tensor) -> None:
        self._file.seek(start * self._plane_bytes)
        self._file.write(slab.to("cpu", self.dtype).contiguous().view(torch.uint8).numpy().data)
