"""Stacks from a 2D model: the noise that ties their slices together, and their batches of slices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from monai_gen.data.slices import as_slices, slices_together


def stack_noise(shape: Sequence[int], generator: torch.Generator, shared: float) -> Tensor:
    """Standard normal (C, x, y, Z) noise, with a correlation of ``shared`` between any two slices."""
    common = torch.randn(*shape[:-1], 1, generator=generator)
    return shared**0.5 * common + (1 - shared) ** 0.5 * torch.randn(*shape, generator=generator)


def slice_batches(stack: Mapping[str, Any], noise: Tensor) -> Iterator[tuple[dict[str, Any], Tensor]]:
    """The batch of one stack and its noise, as batches of its slices. ``slice_place`` already has a row for each."""
    count, size = noise.shape[-1], slices_together(stack["label"].shape[2:])
    rows = {
        key: as_slices(value) if value.ndim == 5 else value.expand(count, *value.shape[1:])
        for key, value in stack.items()
        if isinstance(value, Tensor)
    }
    for start in range(0, count, size):
        own = as_slices(noise)[start : start + size].contiguous()
        fields = {column: values * len(own) for column, values in stack["fields"].items()}
        yield {key: value[start : start + size].contiguous() for key, value in rows.items()} | {"fields": fields}, own
