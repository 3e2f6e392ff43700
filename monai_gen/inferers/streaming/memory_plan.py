"""How thick each layer's slabs are on a CPU, and where its output is kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from monai_gen.inferers.streaming.layers import Layer

# A slab in flight exists about this many times: read, upsampled, normalised, convolved, and as the allocator's slack.
_SLAB_COPIES = 10
_WORKSPACE_SHARE = 0.5
# Beyond this size a thicker slab is no faster.
_USEFUL_SLAB_BYTES = 2**26


@dataclass(frozen=True)
class Step:
    """``shape`` is the output's (X, Y, Z, channels). It goes to scratch file number ``file``, or else to memory.

    With ``in_place``, it is written over its shortcut's input, each plane of which has been read by then.
    ``workspace`` is the bytes that its slabs take while it runs.
    """

    layer: Layer
    shape: tuple[int, ...]
    size: int
    thickness: int
    file: int | None = None
    in_place: bool = False
    workspace: int = 0


def plan_steps(layers: Sequence[Layer], shape: Sequence[int], dtype: torch.dtype, limit: float) -> list[Step]:
    """A step for each layer, for an input of this spatial size and a ``limit`` in bytes."""
    slab_bytes = min(limit * _WORKSPACE_SHARE / _SLAB_COPIES, _USEFUL_SLAB_BYTES)
    sized = _sized_steps(layers, shape, dtype, slab_bytes)
    room = limit - min(limit * _WORKSPACE_SHARE, max(step.workspace for step in sized))
    steps: list[Step] = []
    for step in sized:
        layer, size, last = step.layer, step.size, step is sized[-1]
        live = steps[-1:] if layer.shortcut is None else steps[-2:]
        held = sum(kept.size for kept in live if kept.file is None)
        fits, skip = held + size <= room, live[0] if layer.shortcut is not None else None
        file, in_place = None, False
        if skip is not None and (size == skip.size or (size < skip.size and skip.file is not None and not fits)):
            file, in_place = skip.file, True
        elif not fits and not last:
            # Files are used again, since overwriting pages is much faster than allocating them.
            file = min({0, 1, 2} - {kept.file for kept in live})
        steps.append(replace(step, file=file, in_place=in_place))
    return steps


def _sized_steps(layers: Sequence[Layer], shape: Sequence[int], dtype: torch.dtype, slab_bytes: float) -> list[Step]:
    steps = []
    for layer in layers:
        last, conv, output = layer is layers[-1], layer.conv, layer.output_shape(shape)
        read = math.prod(output[1:] if layer.upsample else shape[1:]) * conv.in_channels * conv.stride[0]
        plane = max(read, math.prod(output[1:]) * conv.out_channels) * (4 if last else dtype.itemsize)
        size = math.prod(output) * conv.out_channels * dtype.itemsize
        thickness = max(int(slab_bytes // plane), 2)
        workspace = _SLAB_COPIES * min(thickness, output[0]) * plane
        steps.append(Step(layer, (*output, conv.out_channels), size, thickness, workspace=workspace))
        shape = output
    return steps


def host_bytes(steps: Sequence[Step]) -> int:
    """The peak of activations and slabs, without the input and the output."""
    peak = 0
    for index, step in enumerate(steps):
        read = steps[max(index - (1 if step.layer.shortcut is None else 2), 0) : index]
        written = [] if step.in_place or step is steps[-1] else [step]
        peak = max(peak, step.workspace + sum(held.size for held in (*read, *written) if held.file is None))
    return peak


def scratch_bytes(steps: Sequence[Step]) -> int:
    files = {step.file for step in steps} - {None}
    return sum(max(step.size for step in steps if step.file == file) for file in files)
