"""Activations as pieces of (planes, Y, Z, channels), spread over the device, host memory and disk."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from monai_gen.inferers.streaming.activations import SpilledActivation
from monai_gen.inferers.streaming.sweeps import Placement
from monai_gen.inferers.streaming.transfers import Link

# A tensor on the device, or what gives it on the host.
Piece = Tensor | Callable[[], Tensor]


class TieredActivation:
    """An activation that is written once, in order, and read in order any number of times.

    Each tier takes its share of every stretch of planes. Copies are so spread over a sweep, and an activation that
    is freed as it is read makes room in every tier at the pace at which the next one fills it.
    """

    def __init__(self, placement: Placement, link: Link, spill: SpilledActivation | None = None) -> None:
        self._placement, self._link, self._spill = placement, link, spill
        self._pieces: deque[Piece] = deque()
        self._written = 0

    def adopt(self, values: Tensor) -> None:
        """Take a whole volume where it is, without a copy."""
        if values.is_cpu:
            self._pieces.extend(part.contiguous for part in values.split(self._placement.piece))
        else:
            self._pieces.append(values)

    def append(self, slab: Tensor) -> None:
        if not self._placement.moved:
            self._pieces.append(slab)
            return
        for part in slab.split(self._placement.piece):
            before, after = self._shares(self._written), self._shares(self._written + len(part))
            self._written += len(part)
            device, host, disk = part.split([now - then for now, then in zip(after, before, strict=True)])
            if len(device):
                self._pieces.append(device.clone())  # A view would keep the whole slab on the device.
            if len(host):
                copy = torch.empty(host.shape, dtype=host.dtype)
                self._link.download(host, copy)
                self._pieces.append(copy.contiguous)
            if len(disk):
                assert self._spill is not None
                copy = torch.empty(disk.shape, dtype=disk.dtype)
                self._link.download(disk, copy, partial(self._spill.write, before[2], copy))
                self._pieces.append(partial(self._spill.read, before[2], after[2]))

    def _shares(self, planes: int) -> tuple[int, int, int]:
        """How many of the first ``planes`` are on the device, on the host and on disk."""
        place = self._placement
        device = planes * place.device // (place.device + place.moved)
        host = (planes - device) * place.host // place.moved
        return device, host, planes - device - host

    def pieces(self, *, spend: bool) -> Iterator[Tensor]:
        """Each piece on the device, while the next to cross the bus is on its way. ``spend`` forgets them."""
        pending = self._pieces if spend else deque(self._pieces)
        coming = self._start_next(pending)
        while pending:
            if isinstance(pending[0], Tensor):
                yield pending.popleft()  # type: ignore[misc]
            else:
                pending.popleft()
                # In a list, so that this frame does not keep the piece alive once its reader is done with it.
                arrived = [coming()]
                coming = self._start_next(pending)
                yield arrived.pop()

    def _start_next(self, pending: Iterable[Piece]) -> Callable[[], Tensor]:
        away = next((piece for piece in pending if not isinstance(piece, Tensor)), None)
        return Tensor if away is None else self._link.upload(away())


class Window:
    """The planes of one activation that a sweep still needs. Each is fetched or computed once, whoever reads it.

    Args:
        more: ``more(start, stop)`` gives the next planes from ``start``. It may end before or after ``stop``.
    """

    def __init__(self, more: Callable[[int, int], Tensor]) -> None:
        self._more, self._end = more, 0
        self._held: deque[tuple[int, Tensor]] = deque()
        self._needed_from: list[int] = []

    def reader(self, overlap: int) -> Callable[[int, int], list[Tensor]]:
        """``read(start, stop)`` gives those planes in pieces. It may start ``overlap`` planes before its last stop."""
        self._needed_from.append(0)
        return partial(self._read, len(self._needed_from) - 1, overlap)

    def _read(self, reader: int, overlap: int, start: int, stop: int) -> list[Tensor]:
        while self._end < stop:
            self._held.append((self._end, self._more(self._end, stop)))
            self._end += len(self._held[-1][1])
        assert self._held[0][0] <= start
        found = [
            piece[max(start - first, 0) : stop - first]
            for first, piece in self._held
            if first < stop and first + len(piece) > start
        ]
        self._needed_from[reader] = stop - overlap
        while self._held and self._held[0][0] + len(self._held[0][1]) <= min(self._needed_from):
            self._held.popleft()
        return found
