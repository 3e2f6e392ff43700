"""Chooses, for an accelerator, which activations are stored, in which tiers, and which are computed again.

Each GroupNorm needs a whole sweep for its statistics before the next layer can start. A sweep may store its output,
or leave later sweeps to compute it again from what is stored. The search takes the lowest estimated time that fits.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from monai_gen.inferers.streaming.geometry import INPUT, Geometry
from monai_gen.inferers.streaming.sweeps import (
    Placement,
    Sweep,
    estimated_seconds,
    input_sweep,
    traffic,
    working_bytes,
)
from monai_gen.inferers.streaming.transfers import BUFFERS_EACH_WAY

# How much of the device's room goes to slabs in flight. The rest stores activations.
_WORKING_SHARES = (1, 7 / 8, 3 / 4, 1 / 2, 3 / 8, 1 / 4, 3 / 16, 1 / 8, 1 / 16)
_LONGEST_CHAIN = 8
_LARGEST_PIECE, _LARGEST_BUFFER, _SMALLEST_BUFFER = 2**28, 2**26, 2**10
# Pieces on the host beyond the stored ones: those not yet freed, and those passing to or from disk.
_LOOSE_PIECES = 6


@dataclass(frozen=True)
class DevicePlan:
    """The sweeps in order, and their totals. ``stored`` maps each live activation to the sweep that wrote it.

    ``device_bytes`` is without the network's own weights, and ``host_bytes`` without the input and the result.
    """

    stored: Mapping[int, Sweep]
    input_piece: int
    buffer_bytes: int
    sweeps: tuple[Sweep, ...] = ()
    seconds: float = 0
    device_bytes: int = 0
    host_bytes: int = 0
    scratch_bytes: int = 0
    to_device_bytes: int = 0
    to_host_bytes: int = 0


def plan_sweeps(geometry: Geometry, device_room: float, host_room: float) -> DevicePlan:
    """The plan for these bytes. If even single planes do not fit the device, it is the smallest plan there is."""
    searches = [
        _Search(geometry, device_room * share, device_room * (1 - share), host_room) for share in _WORKING_SHARES
    ]
    plans = [plan for search in searches for plan in search.plans(recompute=False)]
    resident = [plan for plan in plans if not any(sweep.placement and sweep.placement.moved for sweep in plan.sweeps)]
    plans = resident or [plan for search in searches for plan in search.plans(recompute=True)] + plans
    plans = plans or _Search(geometry, 0, 0, host_room, strict=False).plans(recompute=False)
    return min(plans, key=lambda plan: (plan.seconds, plan.device_bytes))


class _Search:
    """Goes through the layers, keeping the cheapest plan so far for each set of live activations."""

    def __init__(self, geometry: Geometry, working: float, storage: float, host: float, *, strict: bool = True) -> None:
        self.geometry, self.working, self.storage, self.strict = geometry, working, storage, strict
        largest = max(map(geometry.size, geometry.shapes))
        # A power of two, to which PyTorch rounds pinned memory up.
        self.buffer = 2 ** int(math.log2(max(min(host / 64, largest / 64, _LARGEST_BUFFER), _SMALLEST_BUFFER)))
        self.piece = min(working / 16, host / 32, _LARGEST_PIECE)
        self.staging = 2 * BUFFERS_EACH_WAY * self.buffer
        self.loose = int(_LOOSE_PIECES * max(min(self.piece, largest), *geometry.plane_bytes.values()))
        self.host = host - self.staging - self.loose

    def plans(self, *, recompute: bool) -> list[DevicePlan]:
        piece = self._piece(INPUT)
        plans = [DevicePlan({INPUT: input_sweep(self.geometry, piece)}, piece, self.buffer)]
        for index in range(len(self.geometry.layers)):
            found = [longer for plan in plans for longer in self._continuations(plan, index, recompute)]
            found.sort(key=lambda plan: -plan.seconds)
            plans = list({frozenset(plan.stored): plan for plan in found}.values())
        return plans

    def _piece(self, index: int) -> int:
        return min(max(int(self.piece // self.geometry.plane_bytes[index]), 1), self.geometry.depth[index])

    def _continuations(self, plan: DevicePlan, index: int, recompute: bool) -> Iterator[DevicePlan]:
        geometry = self.geometry
        layers, sources = geometry.chain([index], plan.stored)
        if len(layers) > _LONGEST_CHAIN:
            return
        if index == geometry.last:
            yield from self._with(plan, Sweep(layers, sources, frozenset(plan.stored), None))
            return
        needed = geometry.chain(geometry.inputs(index + 1), {*plan.stored, index})[1]
        spent = frozenset(plan.stored) - set(needed)
        yield from self._with(plan, Sweep(layers, sources, spent, self._placement(plan, index, spent)))
        if recompute and geometry.is_measured(index):
            yield from self._with(plan, Sweep(layers, sources, frozenset(), None))
        elif recompute:
            yield plan

    def _held(self, stored: Mapping[int, Sweep], tier: str) -> int:
        planes = {index: getattr(sweep.placement, tier) for index, sweep in stored.items() if index != INPUT}
        return sum(count * self.geometry.plane_bytes[index] for index, count in planes.items())

    def _placement(self, plan: DevicePlan, index: int, spent: frozenset[int]) -> Placement:
        """Fills the device, then the host. The output grows as evenly as the spent sources shrink, into their room."""
        kept = {key: sweep for key, sweep in plan.stored.items() if key not in spent}
        depth, plane = self.geometry.depth[index], self.geometry.plane_bytes[index]
        device = min(max(int((self.storage - self._held(kept, "device")) // plane), 0), depth)
        host = min(max(int((self.host - self._held(kept, "host")) // plane), 0), depth - device)
        return Placement(device, host, depth - device - host, self._piece(index))

    def _thickest(self, plan: DevicePlan, sweep: Sweep) -> tuple[int, float] | None:
        depth = self.geometry.depth[sweep.target]
        for thickness in (depth, *(2**power for power in reversed(range((depth - 1).bit_length())))):
            if (needed := working_bytes(self.geometry, sweep, plan.stored, thickness)) <= self.working:
                return thickness, needed
        return None if self.strict else (1, needed)

    def _with(self, plan: DevicePlan, sweep: Sweep) -> Iterator[DevicePlan]:
        """The plan with this sweep added, if it fits."""
        if (fit := self._thickest(plan, sweep)) is None:
            return
        sweep = replace(sweep, thickness=fit[0])
        written = {sweep.target: sweep} if sweep.placement else {}
        after = {index: made for index, made in plan.stored.items() if index not in sweep.spent} | written
        device, host = (max(self._held(plan.stored, tier), self._held(after, tier)) for tier in ("device", "host"))
        disk = self._held({**plan.stored, **written}, "disk")  # A file is only given back whole.
        up, down, _ = traffic(self.geometry, sweep, plan.stored)
        yield replace(
            plan,
            stored=after,
            sweeps=(*plan.sweeps, sweep),
            seconds=plan.seconds + estimated_seconds(self.geometry, sweep, plan.stored),
            device_bytes=max(plan.device_bytes, device + int(fit[1])),
            host_bytes=max(plan.host_bytes, self.staging + (host + self.loose if host or disk else 0)),
            scratch_bytes=max(plan.scratch_bytes, disk),
            to_device_bytes=plan.to_device_bytes + up,
            to_host_bytes=plan.to_host_bytes + down,
        )
