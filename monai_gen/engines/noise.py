"""Training noise, drawn on the host so that it is the same for every device, and one iteration ahead."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from monai_gen.utils.background import Workers
from monai_gen.utils.devices import send
from monai_gen.utils.seeding import torch_generator

Keys = Sequence[tuple[Hashable, ...]]

_THREADS = 4


def _fill(row: Tensor, key: tuple[Hashable, ...]) -> None:
    row.normal_(generator=torch_generator(*key))


class NoiseAhead:
    """Draws a batch of standard normal noise with a key for each sample. Drawing early changes no value."""

    def __init__(self) -> None:
        self._workers = Workers(_THREADS)
        self._started: dict[str, tuple[tuple, Tensor, list[Future]]] = {}

    def draw(self, purpose: str, like: Tensor, keys: Keys, *, following: Keys) -> Tensor:
        """Noise for ``keys``. That for ``following`` is then started, on the guess that its shape will be the same."""
        if like.is_cpu:  # Its cores have no time to spare.
            return torch.stack([torch.randn(like.shape[1:], generator=torch_generator(*key)) for key in keys])
        request, noise, rows = self._started.pop(purpose, (None, like, []))
        if request != (like.shape, keys):
            for row in rows:
                row.cancel()
            request, noise, rows = self._start(like, keys)
        self._started[purpose] = self._start(like, following)
        for row in rows:
            row.result()
        return send(noise, like.device)

    def _start(self, like: Tensor, keys: Keys) -> tuple[tuple, Tensor, list[Future]]:
        noise = torch.empty(like.shape, pin_memory=like.is_cuda)
        return (like.shape, keys), noise, [self._workers.submit(_fill, *pair) for pair in zip(noise, keys, strict=True)]

    def close(self) -> None:
        self._started = {}
        self._workers.close()
