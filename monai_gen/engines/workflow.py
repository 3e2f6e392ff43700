"""What every engine here adds to MONAI's ``Workflow``."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, Workflow

from monai_gen import distributed
from monai_gen.engines.batches import Decollated
from monai_gen.engines.job_queue import JobQueue
from monai_gen.utils.background import Writers

logger = logging.getLogger(__name__)


def flatten_handlers(handlers: Any) -> Iterator[Any]:
    """Lists may nest, and a disabled component is None."""
    if isinstance(handlers, Iterable) and not hasattr(handlers, "attach"):
        for item in handlers:
            yield from flatten_handlers(item)
    elif handlers is not None:
        yield handlers


class HandlerFriendly(Workflow):
    """Decollates so that both libraries' handlers work, and attaches metrics without needing a key metric."""

    def _register_decollate(self) -> None:
        @self.on(IterationEvents.MODEL_COMPLETED)
        def decollate(engine: Workflow) -> None:
            state = engine.state
            if isinstance(state.output, Mapping) and "image" in state.output:
                size = len(state.output["image"])
                state.output = Decollated.of(state.output, size)
                if isinstance(state.batch, Mapping):
                    state.batch = Decollated.of(state.batch, size)

    def _attach(self, key_metric: Any, additional_metrics: Any, handlers: Any) -> None:
        if key_metric is not None:
            self._register_metrics(key_metric, additional_metrics)
        else:
            for name, metric in (additional_metrics or {}).items():
                metric.attach(self, name)
        self._register_handlers(list(flatten_handlers(handlers)))


class JobEngine(HandlerFriendly):
    """One pass over independent jobs, an iteration each. A rank that comes free takes the next that is not yet done.

    ``state.epoch_length`` and ``state.jobs_done`` count the jobs of all ranks, and ``state.iteration`` this rank's.

    Args:
        groups: the positions of all jobs, in lists that each go to one rank. By default each job goes alone.
        writers: threads for the writes that an iteration leaves running. They end before the epoch does.
    """

    def __init__(
        self,
        jobs: Sequence[Any],
        *,
        is_done: Callable[[Any], bool],
        handlers: Iterable | None = None,
        groups: Sequence[Sequence[int]] | None = None,
        writers: int = 1,
    ) -> None:
        pending = distributed.on_main_at_length(lambda: {index for index, job in enumerate(jobs) if not is_done(job)})
        if len(pending) < len(jobs):
            logger.info("%d of %d are already done.", len(jobs) - len(pending), len(jobs))
        groups = groups or [[index] for index in range(len(jobs))]
        self._queue = JobQueue([own for group in groups if (own := [jobs[i] for i in group if i in pending])])
        self._writers = Writers(writers)
        super().__init__(
            torch.device("cpu"), 1, [job for group in self._queue.groups for job in group], decollate=False
        )
        self.state.jobs_done = 0
        self.add_event_handler(Events.ITERATION_COMPLETED, self._count_job)
        # The other ranks have taken the rest of the epoch.
        self.add_event_handler(Events.DATALOADER_STOP_ITERATION, lambda: self.terminate_epoch())
        self.add_event_handler(Events.EPOCH_COMPLETED | Events.COMPLETED, lambda: self._writers.wait())
        self._attach(None, None, handlers)

    def _count_job(self) -> None:
        self.state.jobs_done = self._queue.count_done()

    def _next_jobs(self, count: int) -> list[Any]:
        """Jobs that this rank will do after the current one, if there are enough for it to reserve any."""
        return [job for group in self._queue.upcoming(count) for job in group]

    def run(self) -> None:  # type: ignore[override]
        with distributed.at_own_pace() as counters:
            # Not at once: a run that goes on after an interrupt keeps its place.
            restart = self.add_event_handler(Events.STARTED, lambda: self._queue.restart(counters))
            try:
                if distributed.rank() < len(self._queue.groups):
                    # The queue is not ``data_loader``, which a handler can read without taking jobs.
                    Engine.run(self, self._queue, max_epochs=self.state.max_epochs)
                self._writers.wait()
            finally:
                restart.remove()
                self._writers.close()
                self._stop_preparing()
        self.finish()

    def _stop_preparing(self) -> None:
        """End the threads that work on later jobs, also after an error."""

    def finish(self) -> None:
        """Called on every rank once the jobs of all are done."""
