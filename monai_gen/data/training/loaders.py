"""Loaders whose batches depend only on the seed and on how many samples came before."""

import itertools
import math
import signal
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from monai_gen import distributed
from monai_gen.data.training.resident import ResidentLatents
from monai_gen.data.volume import pad_to
from monai_gen.errors import UserError
from monai_gen.utils.devices import uploads_in_background
from monai_gen.utils.seeding import numpy_generator

_Key = tuple[int, int]


def pad_collate(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Stack the keys that all items have. Images are padded to the largest, and ``valid`` marks the padding."""
    batch = {}
    for key in (key for key in items[0] if all(key in item for item in items)):
        values = [item[key] for item in items]
        if isinstance(values[0], Tensor) and values[0].ndim in (3, 4):
            shape = np.max([value.shape[1:] for value in values], axis=0).tolist()
            values = [pad_to(value, shape, repeat_edge=key != "valid") for value in values]
        batch[key] = default_collate(values)
    return batch


def _leave_signals_to_the_trainer(_worker: int) -> None:
    # Ctrl-C and cluster schedulers signal the whole process group. A worker that died would abort the last checkpoint.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


class _Batches(Dataset):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, keys: tuple[_Key, list[_Key]]) -> list[dict[str, Any]]:
        first, own = keys
        dataset = self.dataset.sized_like(first) if hasattr(self.dataset, "sized_like") else self.dataset
        return [dataset[key] for key in own]


class TrainingLoader:
    """This rank's batches from an endless stream of shuffled epochs.

    Sample ``n`` of the stream is the same for any batch size and number of ranks, so no batch is short, no case is
    dropped, and a trainer resumes by calling ``seek``. Only the choice of a ``LatentPatches``'s small size is made
    for a whole update, so that no rank waits for another's larger patch.

    Args:
        dataset: gives a dictionary when it is indexed by (epoch, position), as ``ScanPatches`` does.
        batch_size: the number of items in a batch, on each rank.
        accumulation_steps: the number of batches in an update. The loader's length is a whole number of updates.
        num_workers: the number of processes that read items. With 0 they are read in this one.
        seed: decides the order of each epoch.

    Example::

        loader = TrainingLoader(patches, batch_size=2)
        batch = next(iter(loader))
    """

    def __init__(
        self, dataset: Any, *, batch_size: int = 1, accumulation_steps: int = 1, num_workers: int = 0, seed: int = 0
    ) -> None:
        if not len(dataset):
            raise UserError("This stage has no case to train on. A ControlNet needs training cases with labels.")
        self.dataset, self.batch_size, self.accumulation_steps = dataset, batch_size, accumulation_steps
        self.num_workers, self.seed = num_workers, seed
        self._position = 0
        self._device: torch.device | None = None
        self._stream: Generator[dict[str, Any], None, None] | None = None

    def __len__(self) -> int:
        """Iterations in about one pass over the cases, in whole updates."""
        samples_per_update = self.batch_size * self.accumulation_steps * distributed.world_size()
        return math.ceil(len(self.dataset) / samples_per_update) * self.accumulation_steps

    def seek(self, samples_seen: int) -> None:
        self._position = samples_seen

    def feed(self, device: torch.device) -> None:
        """Let ``LatentPatches`` stay on a GPU if they fit. A batch's ``image`` and ``label`` are then already there."""
        self._device = device if uploads_in_background(device) else None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.close()
        self._stream = self._batches()
        return self._stream

    def close(self) -> None:
        """Stop the workers."""
        if self._stream is not None:
            self._stream.close()

    def _batches(self) -> Generator[dict[str, Any], None, None]:
        resident = self._device and ResidentLatents.where_they_fit(self.dataset, self._device)
        for batch in DataLoader(
            _Batches(resident.outlines if resident else self.dataset),
            batch_size=None,
            sampler=self._keys(),
            num_workers=self.num_workers,
            collate_fn=pad_collate,
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),  # Keeps the loader from drawing on the global one.
            pin_memory=torch.cuda.is_available(),
        ):
            yield resident.complete(batch) if resident else batch

    def _keys(self) -> Iterator[tuple[_Key, list[_Key]]]:
        """For each of this rank's batches, the key of its update's first sample, and its own keys."""
        count, together = len(self.dataset), self.batch_size * distributed.world_size()
        order = lru_cache(4)(lambda epoch: numpy_generator(self.seed, "order", epoch).permutation(count))

        def key(number: int) -> _Key:
            return number // count, int(order(number // count)[number % count])

        for position in itertools.count(self._position, together):
            own = position + distributed.rank() * self.batch_size
            first = position - position % (together * self.accumulation_steps)
            yield key(first), [key(number) for number in range(own, own + self.batch_size)]


def validation_loader(dataset: Any, *, max_cases: int | None = None) -> DataLoader:
    """This rank's share of the first ``max_cases`` items, one at a time. No item is repeated to even out the ranks."""
    share = distributed.shard(range(len(dataset))[:max_cases])
    return DataLoader(Subset(dataset, share), collate_fn=pad_collate, generator=torch.Generator())
