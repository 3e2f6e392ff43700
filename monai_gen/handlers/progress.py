"""One progress bar for a whole stage."""

import sys
import time
from typing import Any

from ignite.engine import Engine, Events
from tqdm import tqdm

from monai_gen import distributed


class ProgressBar:
    """Shows the steps done, the time left and the loss, on rank 0. Ignite's own bar restarts with every epoch.

    Args:
        title: the text before the bar.

    Example::

        ProgressBar("diffusion").attach(trainer)
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self._bar: Any = None
        self._shown_at = 0.0

    def attach(self, engine: Engine) -> None:
        if distributed.is_main():
            engine.add_event_handler(Events.ITERATION_STARTED, self._open)
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._advance)
            engine.add_event_handler(Events.COMPLETED, self._close)

    def _open(self, engine: Any) -> None:
        if self._bar is None:
            self._bar = tqdm(
                desc=self.title,
                total=getattr(engine, "max_steps", engine.state.epoch_length),
                initial=getattr(engine.state, "step", 0),
                mininterval=0.5 if sys.stderr.isatty() else 15,  # A log file keeps every redraw.
                maxinterval=60,
                smoothing=0.05,
                dynamic_ncols=True,
            )

    def _advance(self, engine: Any) -> None:
        output = engine.state.output
        if time.monotonic() - self._shown_at > 1 and hasattr(output, "keys") and "loss" in output:
            self._shown_at = time.monotonic()
            # Reading the output's loss would wait for the device. A trainer reads one every few steps anyway.
            is_on_device = hasattr(engine, "optimizer_step") and not getattr(output["loss"], "is_cpu", True)
            if (loss := engine.optimizer_step.loss if is_on_device else output["loss"]) is not None:
                self._bar.set_postfix(loss=f"{float(loss):.4f}", refresh=False)
        done = getattr(engine.state, "jobs_done", engine.state.iteration)
        self._bar.update(getattr(engine.state, "step", done) - self._bar.n)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
