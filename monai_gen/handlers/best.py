"""Keeping the best validated weights, and stopping when they no longer improve."""

import logging
import math
from typing import Any, Literal

from ignite.engine import Events

from monai_gen.engines import BaseTrainer
from monai_gen.errors import UserError, brief
from monai_gen.handlers.cadence import every_steps

logger = logging.getLogger(__name__)

_USUAL_METRICS = ("loss", "psnr", "dice")


class BestWeights:
    """Follows a validation score. Attach it after ``Validation`` and before ``Checkpointer``, which saves its state.

    Args:
        keep: make the best validated weights the trainer's final ones.
        patience: stop after this many validations in a row without a better score.
        earliest: the share of the steps before which validations do not count.
        metric: the name of one of the evaluator's scores; by default ``loss``, ``psnr`` or ``dice``.
        mode: whether lower or higher is better; by default, lower only for a loss.

    Example::

        Validation(evaluator, interval=500).attach(trainer)
        BestWeights(patience=5).attach(trainer)
    """

    def __init__(
        self,
        *,
        keep: bool = True,
        patience: int | None = None,
        earliest: float = 0.0,
        metric: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        self.keep, self.patience, self.earliest, self.metric, self.mode = keep, patience, earliest, metric, mode
        self.score, self.step, self.waited = -math.inf, 0, 0
        self.weights: dict[str, Any] | None = None

    def attach(self, trainer: BaseTrainer) -> None:
        trainer.keep_state("best_weights", self)
        trainer.add_event_handler(Events.STARTED, self._start)
        trainer.add_event_handler(every_steps(1), self._compare)
        trainer.add_event_handler(Events.COMPLETED, self._hand_over)

    def _start(self) -> None:
        # A stopped run only starts again when it is asked for more steps.
        if self.patience and self.waited >= self.patience:
            self.waited = 0

    def _score(self, metrics: dict[str, Any]) -> float:
        """The followed score, with a sign that makes higher better."""
        names = [self.metric] if self.metric else _USUAL_METRICS
        if (name := next((name for name in names if f"val_{name}" in metrics), None)) is None:
            known = [key.removeprefix("val_") for key in metrics if key.startswith("val_")]
            raise UserError(
                f"keep_best and patience need the validation score {' or '.join(names)}, and there is "
                f"{brief(known) or 'none'}. Hold cases out, or name one as STAGE_best::metric."
            )
        mode = self.mode or ("min" if "loss" in name else "max")
        return float(metrics[f"val_{name}"]) * (-1 if mode == "min" else 1)

    def _compare(self, trainer: BaseTrainer) -> None:
        step = trainer.state.step
        if getattr(trainer.state, "validated_step", None) != step or step < self.earliest * trainer.max_steps:
            return
        if (score := self._score(trainer.state.metrics)) > self.score:
            self.score, self.step, self.waited = score, trainer.state.step, 0
            self.weights = trainer.averaged_weights() if self.keep else None
        else:
            self.waited += 1
            if self.patience and self.waited >= self.patience and not trainer.finished:
                logger.info("The score has not improved in %d validation(s) since step %d.", self.waited, self.step)
                trainer.terminate()

    def _hand_over(self, trainer: BaseTrainer) -> None:
        if self.keep and self.weights is None:
            logger.warning("keep_best was not set when the best validation ran, so the last weights are stored.")
        elif self.keep:
            logger.info("Keeping the weights of step %d, which validated best.", self.step)
            trainer.chosen_weights = self.weights

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score, "step": self.step, "waited": self.waited, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.score, self.step, self.waited, self.weights = (state[key] for key in self.state_dict())
