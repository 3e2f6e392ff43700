"""Cadence as an event filter."""

from typing import Any

from ignite.engine import Events


def every_steps(interval: int | None) -> Any:
    """The end of every ``interval``-th step of a trainer, and of its last. None leaves only the last."""

    def is_due(trainer: Any, _iteration: int) -> bool:
        return trainer.between_steps and (trainer.finished or bool(interval and trainer.state.step % interval == 0))

    return Events.ITERATION_COMPLETED(event_filter=is_due)
