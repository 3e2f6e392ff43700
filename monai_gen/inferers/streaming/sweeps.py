"""One sweep through the volume on an accelerator: what it holds there, and what it is estimated to cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from monai_gen.inferers.streaming.geometry import INPUT, Geometry

# Round figures for a data-centre GPU. They only rank plans, and every plan gives the same result.
FLOPS_PER_SECOND = {2: 100e12, 4: 25e12}  # By the bytes of a value.
DEVICE_BYTES_PER_SECOND = 1e12
BUS_BYTES_PER_SECOND = 10e9
DISK_BYTES_PER_SECOND = 1e9
SECONDS_PER_SLAB = 2e-4
# Normalising, activating and measuring go over a slab about this many times.
_TOUCHES = 6


@dataclass(frozen=True)
class Placement:
    """How many of an activation's planes each tier holds, and how many of them cross the bus together."""

    device: int
    host: int
    disk: int
    piece: int

    @property
    def moved(self) -> int:
        return self.host + self.disk


@dataclass(frozen=True)
class Sweep:
    """Runs ``layers`` together from the stored ``sources``, for ``thickness`` planes of the last one at a time.

    Without a ``placement``, only that layer's statistics are kept, or the result if it is the network's last.
    No later sweep reads the ``spent`` sources, so their planes make room as they are read.
    """

    layers: tuple[int, ...]
    sources: tuple[int, ...]
    spent: frozenset[int]
    placement: Placement | None
    thickness: int = 1

    @property
    def target(self) -> int:
        return self.layers[-1]


def working_bytes(geometry: Geometry, sweep: Sweep, stored: Mapping[int, Sweep], thickness: int) -> float:
    """An upper bound on what the sweep holds on the device beside stored activations, at this thickness."""
    target, plane = sweep.target, geometry.plane_bytes
    planes = {index: geometry.thickness(index, target, thickness) for index in sweep.layers}

    def reach(index: int) -> int:
        return 1 + (geometry.span(index + 1, planes[index + 1]) if index + 1 in planes else planes[index + 2])

    total = max(geometry.transient_bytes(index, count) for index, count in planes.items())
    total += sum(geometry.weight_bytes[index] for index in sweep.layers)
    total += 24 * geometry.depth[target] * geometry.shapes[target][3]  # Each plane's moments, and sums of them.
    for index in sweep.layers[:-1]:
        total += min(reach(index) + planes[index], geometry.depth[index]) * plane[index]
    for index in sweep.layers:
        if index - 2 in planes and index - 2 in geometry.inputs(index):
            total += planes[index] * plane[index]  # It waits while its shortcut's input is computed.
    for index in sweep.sources:
        place = stored[index].placement
        assert place is not None
        # Pieces stick out at both ends of a window, and one more is on its way.
        total += min(reach(index) + 3 * place.piece, place.moved) * plane[index]
        if index in sweep.spent:
            piece = place.piece if place.moved else stored[index].thickness
            total += min(piece + geometry.overlap(index + 1) + 1, place.device) * plane[index]
    if target == geometry.last:
        return total + 2 * thickness * geometry.result_plane_bytes
    leaving = sweep.placement is not None and sweep.placement.moved > 0
    return total + leaving * thickness * plane[target]


def traffic(geometry: Geometry, sweep: Sweep, stored: Mapping[int, Sweep]) -> tuple[int, int, int]:
    """Bytes to the device, to the host, and to or from disk, for an input and a result on the host."""
    read = [(place, geometry.plane_bytes[index]) for index in sweep.sources if (place := stored[index].placement)]
    written = [(sweep.placement, geometry.plane_bytes[sweep.target])] if sweep.placement else []
    result = geometry.depth[geometry.last] * geometry.result_plane_bytes if sweep.target == geometry.last else 0
    return (
        sum(place.moved * plane for place, plane in read),
        sum(place.moved * plane for place, plane in written) + result,
        sum(place.disk * plane for place, plane in read + written),
    )


def estimated_seconds(geometry: Geometry, sweep: Sweep, stored: Mapping[int, Sweep]) -> float:
    """Arithmetic, memory traffic, kernel launches, the bus and the disk, as if none overlapped another."""
    up, down, disk = traffic(geometry, sweep, stored)
    seconds = (up + down) / BUS_BYTES_PER_SECOND + disk / DISK_BYTES_PER_SECOND
    slabs = math.ceil(geometry.depth[sweep.target] / sweep.thickness)
    for index in sweep.layers:
        halos = slabs * geometry.overlap(index) * geometry.plane_bytes[index - 1]
        touched = _TOUCHES * (geometry.size(index - 1) + halos + geometry.size(index))
        seconds += geometry.flops[index] / FLOPS_PER_SECOND[geometry.layer_dtype(index).itemsize]
        seconds += touched / DEVICE_BYTES_PER_SECOND + slabs * SECONDS_PER_SLAB
    return seconds


def input_sweep(geometry: Geometry, piece: int) -> Sweep:
    """Stands for the caller, who has put the volume on the host."""
    return Sweep((INPUT,), (), frozenset(), Placement(0, geometry.depth[INPUT], 0, piece))
