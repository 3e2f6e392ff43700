"""A run in optimiser steps, on an engine that counts epochs: where it is, where it goes on, and how it stops."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ignite.engine import Events

from monai_gen import distributed
from monai_gen.engines.batches import Decollated, SkipOnce
from monai_gen.engines.faults import FaultLog
from monai_gen.engines.optimizer_step import OptimizerStep
from monai_gen.engines.workflow import HandlerFriendly
from monai_gen.utils.internals import restart_loader

PROGRESS = ("step", "samples_seen", "samples_in_step", "batches_in_step")


class CountsSteps(HandlerFriendly):
    """Keeps the counts in ``PROGRESS`` on ``state``. Ignite's own counters and the loader's place follow from them."""

    optimizer_step: OptimizerStep
    faults: FaultLog

    def _count_steps(self, max_steps: int | None, max_epochs: int | None) -> None:
        """Call it before any handler is attached."""
        self.max_steps = (max_epochs or 0) * self._steps_per_epoch if max_steps is None else max_steps
        self.state.max_epochs = max(math.ceil(self.max_steps / self._steps_per_epoch), 1)
        self.state.step = self.state.samples_seen = self.state.samples_in_step = self.state.batches_in_step = 0
        self.add_event_handler(Events.EPOCH_STARTED, self._position_loader)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._count_batch)
        self._positioned, self._stop_asked = False, 0

    @property
    def finished(self) -> bool:
        return self.state.step >= self.max_steps

    @property
    def between_steps(self) -> bool:
        """True when no gradient is waiting for its update."""
        return not self.state.batches_in_step

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(self.state.epoch_length / self.optimizer_step.accumulation_steps)

    def _ends_step(self) -> bool:
        last_of_epoch = self.state.iteration % self.state.epoch_length == 0
        return last_of_epoch or self.state.batches_in_step + 1 == self.optimizer_step.accumulation_steps

    def _count_batch(self) -> None:
        """The first handler of each iteration's end, so that an iteration of the user's own is counted too."""
        state = self.state
        size = (
            len(state.output["image"])
            if isinstance(state.output, Mapping | Decollated) and "image" in state.output
            else 0
        )
        state.samples_in_step += (size or getattr(self.data_loader, "batch_size", None) or 1) * distributed.world_size()
        if self._ends_step():
            state.step, state.samples_seen = state.step + 1, state.samples_seen + state.samples_in_step
            state.samples_in_step = state.batches_in_step = 0
        else:
            state.batches_in_step += 1

    def _position_loader(self) -> None:
        """Before the first batch of a run, move the loader to where the state says it was."""
        if self.finished:
            self.terminate()
        elif not self._positioned:
            if hasattr(self.data_loader, "seek"):
                self.data_loader.seek(self.state.samples_seen + self.state.samples_in_step)
            elif skipped := self.state.iteration % self.state.epoch_length:
                self.state.dataloader = SkipOnce(self.data_loader, skipped)
        self._positioned = True

    @contextmanager
    def _from_current_step(self) -> Iterator[None]:
        """Within the block, a run goes from ``state.step`` to ``max_steps``, and all ranks stop together."""
        self._positioned = False
        restart_loader(self)
        self._move_to_step()
        # Added last, so that every handler sees the final iteration before the epoch is cut short.
        stop = self.add_event_handler(Events.ITERATION_COMPLETED, self._stop_if_finished)
        agree = self.add_event_handler(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED, self._agree_on_stopping)
        with stop, agree:
            yield

    def _agree_on_stopping(self) -> None:
        """A handler on one rank stops them all in the same way, since handlers of ``COMPLETED`` wait for every rank."""
        ways: tuple = (False, True, "skip_completed")
        self._stop_asked = max(self._stop_asked, ways.index(self.should_terminate))
        if distributed.is_active() and not self.between_steps:
            self.should_terminate = False  # Until the step ends, each rank has gradients that no checkpoint would hold.
            return
        self.should_terminate, self._stop_asked = ways[distributed.highest(self._stop_asked)], 0
        if self.should_terminate:
            self.faults.review()

    def _stop_if_finished(self) -> None:
        if self.finished and self.state.iteration % self.state.epoch_length:
            self.terminate_epoch()

    def _move_to_step(self) -> None:
        """Derive Ignite's counters from the step, since an epoch's length changes with the number of ranks."""
        state = self.state
        state.epoch, steps = divmod(state.step, self._steps_per_epoch)
        batches = steps * self.optimizer_step.accumulation_steps + state.batches_in_step
        state.iteration = state.epoch * state.epoch_length + batches
        state.max_epochs = max(math.ceil(self.max_steps / self._steps_per_epoch), state.epoch, 1)
