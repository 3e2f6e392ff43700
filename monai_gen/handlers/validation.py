"""Validation on a cadence of steps."""

import logging

from monai.engines import Evaluator

from monai_gen.engines import BaseTrainer
from monai_gen.handlers.cadence import every_steps

logger = logging.getLogger(__name__)


class Validation:
    """Runs an evaluator every ``interval`` steps and at the end. The trainer gets its metrics as ``val_NAME``.

    Args:
        evaluator: any MONAI evaluator.
        interval: a number of optimiser steps. None validates only at the end.

    Example::

        Validation(evaluator, interval=500).attach(trainer)
    """

    def __init__(self, evaluator: Evaluator, *, interval: int | None = None) -> None:
        self.evaluator, self.interval = evaluator, interval

    def attach(self, trainer: BaseTrainer) -> None:
        trainer.add_event_handler(every_steps(self.interval), self)

    def __call__(self, trainer: BaseTrainer) -> None:
        self.evaluator.run(trainer.state.epoch)
        metrics = self.evaluator.state.metrics
        trainer.state.metrics.update({f"val_{name}": value for name, value in metrics.items()})
        trainer.state.validated_step = trainer.state.step
        shown = [
            f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, float) and "_at_" not in name
        ]
        if shown:
            logger.info("Validation at step %d: %s", trainer.state.step, ", ".join(shown))
