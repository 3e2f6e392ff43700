"""What every engine here adds to MONAI's ``Workflow``."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from monai.engines import IterationEvents, Workflow

from monai_gen import distributed
from monai_gen.engines.batches import Decollated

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
    """One pass over independent jobs, an iteration each. Ranks divide the jobs that are not yet done."""

    def __init__(
        self, jobs: Sequence[Any], *, is_done: Callable[[Any], bool], handlers: Iterable | None = None
    ) -> None:
        pending = distributed.on_main(lambda: [index for index, job in enumerate(jobs) if not is_done(job)])
        if len(pending) < len(jobs):
            logger.info("%d of %d are already done.", len(jobs) - len(pending), len(jobs))
        super().__init__(torch.device("cpu"), 1, [jobs[index] for index in distributed.shard(pending)], decollate=False)
        self._attach(None, None, handlers)

    def run(self) -> None:  # type: ignore[override]
        if self.state.epoch_length:
            super().run()
        self.finish()

    def finish(self) -> None:
        """Called on every rank once its own jobs are done."""
