"""Streams one volume on a CPU: a layer at a time, with activations in memory or on disk."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from monai_gen.inferers.streaming.activations import Activation, SpilledActivation
from monai_gen.inferers.streaming.memory_plan import Step
from monai_gen.inferers.streaming.slabs import SlabPass
from monai_gen.utils.devices import release_freed_memory, resident_bytes


def run_on_cpu(
    steps: Sequence[Step],
    volume: Tensor,
    finish: Callable[[Tensor], Tensor],
    *,
    dtype: torch.dtype,
    limit: float,
    scratch_dir: Path,
) -> Tensor:
    """(C, X, Y, Z) to (X, Y, Z, C), with ``finish`` applied to each slab of the last layer. ``limit`` is in bytes."""
    values = volume.movedim(0, -1).float().contiguous()
    source, skip = Activation(values.shape, values.dtype, values), None
    output: Activation
    # Freed slabs fragment the heap, which would otherwise grow far past what is live.
    ceiling = resident_bytes() + limit - min(0.2 * limit, 0.4 * max(step.workspace for step in steps))
    with ExitStack() as cleanup:
        # They have no names, so the system removes them even if the process is killed.
        numbers = {step.file for step in steps} - {None}
        files = {number: cleanup.enter_context(tempfile.TemporaryFile(dir=scratch_dir)) for number in numbers}
        for step, following in zip(steps[:-1], steps[1:], strict=True):
            if step.file is not None:
                output = SpilledActivation(step.shape, dtype, files[step.file])
            else:
                output = skip.reused() if step.in_place and skip is not None else Activation(step.shape, dtype)
            # The first layer has few channels, and reduced precision would round the input itself.
            layer_dtype = torch.float32 if step is steps[0] else dtype
            for start, slab in SlabPass(step.layer, source, skip, layer_dtype).slabs(step.thickness):
                if following.layer.norm is not None:
                    output.measure(slab)
                output.write(start, slab)
                del slab
                release_freed_memory(above=ceiling)
            source, skip = output, source if following.layer.shortcut is not None else None
        result = None
        for start, slab in SlabPass(steps[-1].layer, source, skip, torch.float32).slabs(steps[-1].thickness):
            slab = finish(slab)
            if result is None:
                result = torch.empty((steps[-1].shape[0], *slab.shape[1:]), dtype=slab.dtype)
            result[start : start + len(slab)] = slab
            release_freed_memory(above=ceiling + result.nbytes)
    assert result is not None
    return result
