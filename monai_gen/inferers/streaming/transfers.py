"""Copies between host and accelerator: beside the arithmetic on CUDA, and plain on any other device."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

BUFFERS_EACH_WAY = 8


def _nothing() -> None:
    pass


class Link:
    """Blocking copies, which need nothing of the device. Tensors on the host are contiguous."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, values: Tensor) -> Callable[[], Tensor]:
        """Starts a copy. Call what it returns just before the tensor is used."""
        copy = values.to(self.device)
        return lambda: copy

    def download(self, values: Tensor, into: Tensor, then: Callable[[], None] = _nothing) -> None:
        """Fills ``into`` and calls ``then``, at the latest in ``finish``. ``values`` must not change meanwhile."""
        into.copy_(values.contiguous())
        then()

    def finish(self) -> None:
        """Returns when every copy has arrived."""

    def abandon(self) -> None:
        """Returns when no copy is under way, and delivers nothing more."""


class CudaLane:
    """A side stream, for copies in one direction."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Queues a copy, and returns the event of its end."""
        # Queued kernels may still be writing the source, or using the block that the allocator gave the target.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def hold_kernels(self, event: Any) -> None:
        """Kernels queued from now on wait for the event. The host does not."""
        torch.cuda.current_stream(self._device).wait_event(event)

    def hold_host(self, event: Any) -> None:
        event.synchronize()


class _Ring:
    """A lane's pinned buffers. One is used again only when its copy has ended and its contents are delivered."""

    def __init__(self, lane: CudaLane, size: int) -> None:
        self.lane, self._size = lane, size
        self._idle: list[Tensor] = []
        self._busy: deque[tuple[Tensor, Any, Callable[[], Any]]] = deque()

    def take(self) -> Tensor:
        if len(self._busy) == BUFFERS_EACH_WAY:
            self._retire()
        return self._idle.pop() if self._idle else self.lane.buffer(self._size)

    def lend(self, buffer: Tensor, event: Any, deliver: Callable[[], Any] = _nothing) -> None:
        self._busy.append((buffer, event, deliver))

    def _retire(self) -> None:
        buffer, event, deliver = self._busy.popleft()
        self.lane.hold_host(event)
        deliver()
        self._idle.append(buffer)

    def finish(self) -> None:
        while self._busy:
            self._retire()

    def abandon(self) -> None:
        while self._busy:
            self.lane.hold_host(self._busy.popleft()[1])


def _as_bytes(values: Tensor) -> Tensor:
    assert values.is_contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def _deliver(target: Tensor, buffer: Tensor, then: Callable[[], None]) -> None:
    target.copy_(buffer)
    then()


class PinnedLink(Link):
    """Asynchronous copies through two rings of pinned buffers, so that little of the host's memory is ever locked."""

    def __init__(self, device: torch.device, buffer_bytes: int, *, up: CudaLane, down: CudaLane) -> None:
        super().__init__(device)
        self._size, self._up, self._down = buffer_bytes, _Ring(up, buffer_bytes), _Ring(down, buffer_bytes)
        self._leaving: tuple[Tensor, Any] | None = None

    def upload(self, values: Tensor) -> Callable[[], Tensor]:
        copy = torch.empty(values.shape, dtype=values.dtype, device=self.device)
        sources, targets = _as_bytes(values).split(self._size), _as_bytes(copy).split(self._size)
        for source, target in zip(sources, targets, strict=True):
            buffer = self._up.take()
            event = self._up.lane.copy(target, buffer[: len(source)].copy_(source))
            self._up.lend(buffer, event)

        def arrived() -> Tensor:
            self._up.lane.hold_kernels(event)
            return copy

        return arrived

    def download(self, values: Tensor, into: Tensor, then: Callable[[], None] = _nothing) -> None:
        self._let_go()
        values = values.contiguous()
        sources, targets = _as_bytes(values).split(self._size), _as_bytes(into).split(self._size)
        for source, target in zip(sources, targets, strict=True):
            buffer = self._down.take()
            filled = buffer[: len(source)]
            event = self._down.lane.copy(filled, source)
            self._leaving = values, event
            self._down.lend(
                buffer, event, partial(_deliver, target, filled, then if target is targets[-1] else _nothing)
            )

    def _let_go(self) -> None:
        """The allocator knows nothing of the side stream, and would hand a freed tensor's block to the next kernel.

        ``record_stream`` would prevent that too, but for as long as the host runs ahead, which no plan can bound.
        """
        if self._leaving is not None:
            self._down.lane.hold_kernels(self._leaving[1])
            self._leaving = None

    def finish(self) -> None:
        self._up.finish()
        self._down.finish()
        self._leaving = None

    def abandon(self) -> None:
        self._up.abandon()
        self._down.abandon()
        self._leaving = None


def link_to(device: torch.device, buffer_bytes: int) -> Link:
    if device.type == "cuda":
        return PinnedLink(device, buffer_bytes, up=CudaLane(device), down=CudaLane(device))
    return Link(device)
