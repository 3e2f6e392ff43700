"""Counts what streaming moves and holds on the `sim` device. Import it only in a process that may have that device."""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from monai_gen.inferers.streaming import device_run
from monai_gen.inferers.streaming.activations import SpilledActivation
from monai_gen.inferers.streaming.transfers import Link
from tests.devices import device_rules
from tests.devices import simdevice as sim
from tests.devices.process import reset_counts

_shapes = {}


def shapes_only(op, *args, **kwargs):
    """For ``simdevice.compute``: results of the right shape, in memory that is never touched and so costs nothing."""
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    if not any(isinstance(x, torch.Tensor) for x in tree_leaves((args, kwargs))):
        return op(*args, **kwargs)
    key = op, str(tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs)))
    if key not in _shapes:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _like(x, "meta"), (args, kwargs))
        _shapes[key] = op(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda x: _like(x, "cpu"), _shapes[key])


def _like(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _hold(counts, name, size, owner):
    counts[f"{name}_live"] += size
    counts[name] = max(counts[name], counts[f"{name}_live"])
    weakref.finalize(owner, counts.subtract, {f"{name}_live": size})


@contextmanager
def counting(*, arithmetic=True):
    """Yields a Counter that is complete on leaving: the device's counts, ``host``, ``disk``, ``flops`` and ``faults``.

    ``host`` and ``disk`` are the peak bytes of activations there. Without ``arithmetic``, values are meaningless.
    """
    counts, download = Counter(), Link.download

    def counted_download(link, values, into, *then):
        if into._base is None:  # A view is part of the result.
            _hold(counts, "host", into.nbytes, into)
        download(link, values, into, *then)

    class Spill(SpilledActivation):
        def write(self, start, slab):
            _hold(counts, "disk", slab.nbytes, self)
            if arithmetic:
                super().write(start, slab)

    def compute(op, *args, **kwargs):
        result = op(*args, **kwargs) if arithmetic else shapes_only(op, *args, **kwargs)
        if op is torch.ops.aten.convolution.default:
            counts["flops"] += 2 * args[1].numel() * (args[0] if args[6] else result)[0, 0].numel()
        return result

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(Link, "download", counted_download))
        patches.enter_context(mock.patch.object(device_run, "SpilledActivation", Spill))
        patches.enter_context(mock.patch.object(sim, "compute", compute))
        reset_counts()
        yield counts
    counts.update(sim.counts, faults=len(device_rules.faults))
