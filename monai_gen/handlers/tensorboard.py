"""Training curves."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from monai_gen import distributed
from monai_gen.engines import BaseTrainer
from monai_gen.handlers.cadence import every_steps

_NOISE_BINS = 5


def _on_host(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Move the values to the host in one copy, since each copy waits for the device."""
    away = {name: tensor for name, tensor in values.items() if not tensor.is_cpu}
    parts = torch.cat([*away.values()]).cpu().split([len(tensor) for tensor in away.values()]) if away else ()
    return values | dict(zip(away, parts, strict=True))


class TensorBoardCurves:
    """Logs rank 0's loss terms, the loss by noise level, the learning rate, the gradient's norm and validation scores.

    Attach it after ``Validation``.

    Args:
        log_dir: the folder of TensorBoard's event files.
        interval: the number of steps that each point is the mean of.

    Example::

        TensorBoardCurves("logs", interval=50).attach(trainer)
    """

    def __init__(self, log_dir: Path | str, *, interval: int = 10) -> None:
        self.log_dir, self.interval = log_dir, interval
        self._writer: SummaryWriter | None = None
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def attach(self, trainer: BaseTrainer) -> None:
        if distributed.is_main():
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
            trainer.add_event_handler(every_steps(self.interval), self._write_training)
            trainer.add_event_handler(every_steps(1), self._write_validation)
            trainer.add_event_handler(Events.COMPLETED, self._close)

    def _collect(self, trainer: BaseTrainer) -> None:
        if self._writer is None:
            # Hides what a killed run logged after its last checkpoint.
            self._writer = SummaryWriter(str(self.log_dir), purge_step=trainer.state.step, flush_secs=10)
        for name, value in trainer.state.output.items():
            if name.endswith("loss") or name in ("timesteps", "perplexity"):
                self._values[name].append(torch.as_tensor(value).detach().float().reshape(-1))

    def _write_training(self, trainer: Any) -> None:
        values = _on_host({name: torch.cat(tensors) for name, tensors in self._values.items()})
        self._values.clear()
        timesteps, by_sample = values.pop("timesteps", None), values.pop("sample_loss", None)
        scalars = {f"train/{name}": float(tensor.nanmean()) for name, tensor in values.items()}
        scalars |= {"train/learning_rate": trainer.optimizer.param_groups[0]["lr"]}
        scalars |= {"train/gradient_norm": trainer.optimizer_step.grad_norm}
        if timesteps is not None and by_sample is not None:
            bins = (trainer.process.levels(timesteps) * _NOISE_BINS).long().clamp(max=_NOISE_BINS - 1)
            for index in bins.unique().tolist():
                name = f"loss_by_noise_level/{index / _NOISE_BINS:.1f}-{(index + 1) / _NOISE_BINS:.1f}"
                scalars[name] = float(by_sample[bins == index].nanmean())
        self._write(scalars, trainer.state.step)

    def _write_validation(self, trainer: BaseTrainer) -> None:
        if getattr(trainer.state, "validated_step", None) == trainer.state.step:
            metrics = {name: value for name, value in trainer.state.metrics.items() if isinstance(value, float)}
            self._write(
                {name.replace("val_", "validation/", 1): value for name, value in metrics.items()}, trainer.state.step
            )

    def _write(self, scalars: dict[str, float], step: int) -> None:
        assert self._writer is not None
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def _close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
