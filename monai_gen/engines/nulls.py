"""Has the loader work out the null values that would keep a device waiting, such as a mask without its lesions."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor

from monai_gen import distributed
from monai_gen.engines.batches import Batch, batch_to_device
from monai_gen.internals import version_of
from monai_gen.networks import Conditioner
from monai_gen.networks.conditioned import NULLS
from monai_gen.seeding import torch_generator

Rows = Mapping[str, Sequence[int]]


def with_nulls(conditioners: Mapping[str, Conditioner], batch: Batch, wanted: Rows) -> Batch:
    """The batch with the null inputs of the ``wanted`` samples, by conditioner and row."""
    nulls = {}
    for name, rows in wanted.items():
        own = conditioners[name](batch)
        nulls[name] = {row: conditioners[name].null({key: x[row : row + 1] for key, x in own.items()}) for row in rows}
    return batch | {NULLS: nulls}


def _versions(batch: Batch) -> dict[str, tuple[int, int]]:
    return {key: (id(value), version_of(value)) for key, value in batch.items() if isinstance(value, Tensor)}


class NullsInLoader:
    """Foresees which samples a trainer will drop, and asks its ``TrainingLoader`` for their null values alone.

    It only saves time: the step works out whatever a batch lacks. Attach it before handlers that may change a batch.

    Args:
        rates: by conditioner's name, the share of samples whose null value is needed.
    """

    def __init__(self, conditioners: Mapping[str, Conditioner], rates: Mapping[str, float]) -> None:
        self.conditioners = {name: item for name, item in conditioners.items() if item.slow_null and rates.get(name)}
        self.rates = rates
        self._loaded: Batch = {}
        self._versions: dict[str, tuple[int, int]] = {}

    def attach(self, trainer: Any) -> None:
        # A prepare_batch of the user's own may change what the conditioners read.
        if self.conditioners and trainer.prepare_batch is batch_to_device and hasattr(trainer.data_loader, "complete"):
            trainer.data_loader.complete(partial(with_nulls, self.conditioners), partial(self._coming, trainer))
            trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self._remember)

    def _coming(self, trainer: Any) -> Iterator[Rows]:
        """For each batch from now on, the rows that ``BaseTrainer.dropped`` will draw."""
        size, first_step = trainer.data_loader.batch_size, trainer.state.step
        for number in itertools.count(trainer.state.batches_in_step):
            steps, batches = divmod(number, trainer.optimizer_step.accumulation_steps)
            first = (batches * distributed.world_size() + distributed.rank()) * size
            rows = {
                name: [row for row in range(size) if self._drops(name, trainer.seed, first_step + steps, first + row)]
                for name in self.conditioners
            }
            yield {name: own for name, own in rows.items() if own}

    def _drops(self, name: str, seed: int | None, step: int, place: int) -> bool:
        if seed is None:
            return True  # The draw cannot be foreseen.
        return bool(torch.rand((), generator=torch_generator(seed, f"drop {name}", step, place)) < self.rates[name])

    def _remember(self, trainer: Any) -> None:
        self._loaded = dict(trainer.state.batch)  # Held, so that no other tensor can take one of these ids.
        self._versions = _versions(self._loaded)

    def unless_stale(self, batch: Any) -> Any:
        """The batch, without its null values if a handler has changed it since it was loaded."""
        if isinstance(batch, dict) and NULLS in batch and not self._versions.items() <= _versions(batch).items():
            return {key: value for key, value in batch.items() if key != NULLS}
        return batch
