"""Streams one volume on an accelerator, sweep by sweep as its plan says."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from monai_gen.inferers.streaming.activations import SpilledActivation
from monai_gen.inferers.streaming.device_plan import DevicePlan
from monai_gen.inferers.streaming.device_slabs import DeviceLayer, layout_of, norm_affine, plane_moments
from monai_gen.inferers.streaming.geometry import INPUT, Geometry
from monai_gen.inferers.streaming.sweeps import Placement, Sweep
from monai_gen.inferers.streaming.tiers import TieredActivation, Window
from monai_gen.inferers.streaming.transfers import link_to
from monai_gen.utils.compiling import compiled


def run_on_device(
    plan: DevicePlan,
    volume: Tensor,
    finish: Callable[[Tensor], Tensor],
    *,
    geometry: Geometry,
    scratch_dir: Path,
    compile: bool = False,
) -> Tensor:
    """(C, X, Y, Z) to (X, Y, Z, C) on the volume's device, with ``finish`` applied to each slab of the last layer."""
    with ExitStack() as cleanup:
        # A scratch file has no name, so the system removes it even if the process is killed.
        run = _Run(plan, geometry, lambda: cleanup.enter_context(tempfile.TemporaryFile(dir=scratch_dir)), compile)
        cleanup.callback(run.link.abandon)
        run.stored[INPUT] = TieredActivation(Placement(0, volume.shape[1], 0, plan.input_piece), run.link)
        run.stored[INPUT].adopt(volume.movedim(0, -1).float())
        for sweep in plan.sweeps[:-1]:
            run.advance(sweep)
        return run.result(plan.sweeps[-1], finish, on_host=volume.is_cpu)


def _next_piece(pieces: Iterator[Tensor], start: int, stop: int) -> Tensor:
    return next(pieces)


def _next_slab(layer: DeviceLayer, thickness: int, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    return layer(start, min(stop, start + thickness)).to(dtype)


class _Run:
    def __init__(self, plan: DevicePlan, geometry: Geometry, open_file: Callable[[], IO[bytes]], compile: bool) -> None:
        self.link = link_to(geometry.layers[0].conv.weight.device, plan.buffer_bytes)
        self.stored: dict[int, TieredActivation] = {}
        self._geometry, self._open_file, self._layout = geometry, open_file, layout_of(geometry.layers)
        self._compile, self._moments = compile, compiled(plane_moments, dynamic=True) if compile else plane_moments
        self._affines: dict[int, tuple[Tensor, Tensor]] = {}
        self._files: dict[int, IO[bytes]] = {}

    def advance(self, sweep: Sweep) -> None:
        """Store the sweep's output, or measure it for the next layer's GroupNorm, or both."""
        geometry, target = self._geometry, sweep.target
        output = None if sweep.placement is None else self._new_activation(target, sweep.placement)
        layer, norm, moments = self._chain(sweep), geometry.layers[target + 1].norm, []
        for start, stop in self._ranges(sweep):
            slab = layer(start, stop)
            if norm is not None:
                moments.append(self._moments(slab.detach()))
            if output is not None:
                output.append(slab.to(geometry.dtype))
            del slab
        self.link.finish()
        if norm is not None:
            self._affines[target + 1] = norm_affine(norm, moments)
        for index in sweep.spent:
            del self.stored[index]
            if index in self._files:
                self._files.pop(index).close()

    def result(self, sweep: Sweep, finish: Callable[[Tensor], Tensor], *, on_host: bool) -> Tensor:
        layer, result = self._chain(sweep), None
        for start, stop in self._ranges(sweep):
            slab = finish(layer(start, stop))
            if result is None:
                shape = (self._geometry.depth[sweep.target], *slab.shape[1:])
                result = torch.empty(shape, dtype=slab.dtype, device="cpu" if on_host else slab.device)
            if on_host:
                self.link.download(slab, result[start:stop])
            else:
                result[start:stop] = slab
            del slab
        self.link.finish()
        assert result is not None
        return result

    def _ranges(self, sweep: Sweep) -> list[tuple[int, int]]:
        depth = self._geometry.depth[sweep.target]
        return [(start, min(start + sweep.thickness, depth)) for start in range(0, depth, sweep.thickness)]

    def _new_activation(self, index: int, placement: Placement) -> TieredActivation:
        spill = None
        if placement.disk:
            self._files[index] = self._open_file()
            shape = (placement.disk, *self._geometry.shapes[index][1:])
            spill = SpilledActivation(shape, self._geometry.dtype, self._files[index])
        self.stored[index] = TieredActivation(placement, self.link, spill)
        return self.stored[index]

    def _chain(self, sweep: Sweep) -> DeviceLayer:
        """The sweep's last layer, which pulls planes through the others as it needs them."""
        geometry = self._geometry
        windows = {
            index: Window(partial(_next_piece, self.stored[index].pieces(spend=index in sweep.spent)))
            for index in sweep.sources
        }
        for index in sweep.layers:
            layer = DeviceLayer(
                geometry.layers[index],
                windows[index - 1].reader(geometry.overlap(index)),
                None if geometry.layers[index].shortcut is None else windows[index - 2].reader(0),
                depth=geometry.depth[index - 1],
                affine=self._affines.get(index),
                dtype=geometry.layer_dtype(index),
                layout=self._layout,
                compile=self._compile,
            )
            thickness = geometry.thickness(index, sweep.target, sweep.thickness)
            windows[index] = Window(partial(_next_slab, layer, thickness, geometry.dtype))
        return layer
