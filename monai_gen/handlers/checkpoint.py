"""Resuming, and the checkpoints that make it possible."""

import logging
import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

from ignite.engine import Events

from monai_gen import distributed
from monai_gen.engines import BaseTrainer
from monai_gen.errors import UserError
from monai_gen.weights.checkpoints import CheckpointFolder

logger = logging.getLogger(__name__)

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# Ranks agree on the highest of these: nothing, save, or save and stop with this plus the signal's number.
_CONTINUE, _SAVE, _STOP = 0, 1, 128
_STOPPED = "stopped_short_of"
_LAUNCHER = os.getppid()


class Checkpointer:
    """Restores a trainer from the newest sound checkpoint in ``folder``; saves it by steps, by time and at the end.

    SIGUSR1 saves and continues. SIGTERM and Ctrl-C save at the end of the current step and exit; a second Ctrl-C exits
    at once. Ranks that lose their ``torchrun`` do as on SIGTERM. A stop by a handler is saved too, and holds until
    another number of steps is asked for.

    Attach it after handlers whose work for a step should be done before that step is saved.

    Args:
        folder: where the files ``step_N.pt`` go.
        every_steps, every_seconds: the most steps, and the most time, between two checkpoints.
        keep: how many of the newest checkpoints stay.

    Example::

        Checkpointer("checkpoints", every_steps=1000, every_seconds=600).attach(trainer)
    """

    def __init__(
        self, folder: Path | str, *, every_steps: int | None = None, every_seconds: float | None = None, keep: int = 2
    ) -> None:
        self.folder = CheckpointFolder(folder, keep=keep)
        self.every_steps, self.every_seconds = every_steps, every_seconds
        self._request, self._saved_at = _CONTINUE, 0.0
        self._previous: dict[int, Any] = {}

    def attach(self, trainer: BaseTrainer) -> None:
        self._restore(trainer)
        trainer.add_event_handler(Events.STARTED, self._listen)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._save_if_due)
        trainer.add_event_handler(Events.TERMINATE, self._save_stop)
        trainer.add_event_handler(Events.COMPLETED, self._complete)
        trainer.add_event_handler(Events.EXCEPTION_RAISED, self._fail)

    def _restore(self, trainer: BaseTrainer) -> None:
        if (path := distributed.on_main(self.folder.newest_sound_file)) is None:
            return
        state = self.folder.read(path)
        try:
            trainer.load_state_dict(state)
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(f"{path} is from a run with other networks or settings: {str(error)[:400]}") from error
        if trainer.state.step > trainer.max_steps:
            raise UserError(
                f"{path} is at step {trainer.state.step}, past the {trainer.max_steps} steps now asked for. "
                "Ask for at least that many, or choose a new output_dir."
            )
        if state.get(_STOPPED) == trainer.max_steps and not trainer.finished:
            logger.info(
                "A handler stopped this stage at step %d of %d. To go on, ask for another number of steps.",
                trainer.state.step, trainer.max_steps,
            )  # fmt: skip
            trainer.max_steps = trainer.state.step
        if not trainer.finished:
            logger.info("Resuming at step %d of %d from %s", trainer.state.step, trainer.max_steps, path)

    def _listen(self) -> None:
        self._request, self._saved_at = _CONTINUE, time.monotonic()
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def _stop_listening(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        # Under torchrun one Ctrl-C arrives twice, from the terminal and from the launcher.
        if number == signal.SIGINT and self._request > _STOP and not distributed.is_active():
            raise KeyboardInterrupt
        self._request = max(self._request, _STOP + number if number in (signal.SIGINT, signal.SIGTERM) else _SAVE)

    def _save_if_due(self, trainer: BaseTrainer) -> None:
        if not trainer.between_steps:
            return
        # Ranks have sessions of their own, so nothing else would end them, and they hold the folder's lock.
        if os.getppid() != _LAUNCHER and "TORCHELASTIC_RUN_ID" in os.environ:
            logger.warning("torchrun has died, so its ranks stop.")
            self._request = _STOP + signal.SIGTERM
        step = trainer.state.step
        by_steps = self.every_steps and step % self.every_steps == 0
        by_time = self.every_seconds and time.monotonic() - self._saved_at >= self.every_seconds
        due = _SAVE if by_steps or by_time or trainer.finished else _CONTINUE
        if decision := distributed.highest(max(self._request, due)):
            trainer.faults.review()
            asked = self._request
            self._request = _CONTINUE if asked == _SAVE else asked
            path = distributed.on_main(lambda: self._save(trainer))
            self._saved_at = time.monotonic()
            if asked == _SAVE:
                logger.info("Saved %s", path)
            if decision > _STOP:
                logger.warning("Stopped at step %d, which is saved. Run the same command to continue.", step)
                raise SystemExit(decision)

    def _save_stop(self, trainer: BaseTrainer) -> None:
        if not trainer.finished:
            distributed.on_main(lambda: self._save(trainer))
            logger.info("A handler stopped training at step %d, which is saved.", trainer.state.step)
        self._stop_listening()

    def _save(self, trainer: BaseTrainer) -> Path:
        stopped = {_STOPPED: trainer.max_steps} if trainer.should_terminate else {}
        return self.folder.save(trainer.state.step, trainer.state_dict() | stopped)

    def _complete(self) -> None:
        self._stop_listening()
        if self._request > _STOP:
            raise SystemExit(self._request)

    def _fail(self, _trainer: BaseTrainer, error: BaseException) -> None:
        self._stop_listening()
        raise error
