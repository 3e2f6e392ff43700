"""Cadence as an event filter."""

from typing import Any

from ignite.engine import Events


def every_steps(interval: int | None) -> Any:
    """The event that ends every ``interval``-th optimiser step of a trainer, and its last.

    Args:
        interval: a number of steps. None leaves only the last.

    Example::

        trainer.add_event_handler(every_steps(100), lambda engine: print(engine.state.step))
    """

    def is_due(trainer: Any, _iteration: int) -> bool:
        return trainer.between_steps and (trainer.finished or bool(interval and trainer.state.step % interval == 0))

    return Events.ITERATION_COMPLETED(event_filter=is_due)
