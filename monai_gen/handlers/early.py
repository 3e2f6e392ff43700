"""Keeping weights from early in training, to guide sampling away from their mistakes."""

from typing import Any

from monai_gen.engines import BaseTrainer
from monai_gen.handlers.cadence import every_steps


class EarlyWeights:
    """Keeps the averaged weights after ``share`` of a trainer's steps. Attach it before ``Checkpointer``, which saves
    them.

    Args:
        guidance: the scale that is stored with them, as the model's default.
    """

    def __init__(self, *, share: float, guidance: float = 2.0) -> None:
        self.share, self.guidance = share, guidance
        self.weights: dict[str, Any] | None = None

    def attach(self, trainer: BaseTrainer) -> None:
        trainer.keep_state("early_weights", self)
        trainer.add_event_handler(every_steps(1), self._keep)

    def _keep(self, trainer: BaseTrainer) -> None:
        if trainer.state.step == max(round(self.share * trainer.max_steps), 1):
            self.weights = trainer.averaged_weights()

    def state_dict(self) -> dict[str, Any]:
        return {"share": self.share, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["weights"] is not None and state["share"] != self.share:
            raise ValueError(f"early_share was {state['share']}, and is now {self.share}. Restore it.")
        self.weights = state["weights"]
