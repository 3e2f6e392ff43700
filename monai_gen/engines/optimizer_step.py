"""From losses to a weight update: accumulation, loss scaling, the finite check, clipping, the schedule and the EMA."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.utils.internals import lerp_all, multiply_all


class Outcome(Enum):
    UPDATED = "updated"
    OVERFLOW = "overflow"  # Routine in fp16: the update is skipped and the loss scale lowered.
    NOT_FINITE = "not finite"


@dataclass(frozen=True)
class WarmupDecay:
    """A factor on the learning rate: a linear rise, a plateau, and a linear fall over the last ``decay`` of the run.

    It depends only on the update's number, so a run that is given more steps rejoins the longer run's curve.

    Args:
        total_steps: the length of the run, at whose end the factor is 0.
        warmup_steps: the length of the rise.
        decay: the share of the run that the fall takes.

    Example::

        step = OptimizerStep(optimizer, schedule=WarmupDecay(total_steps=1000, warmup_steps=50))
    """

    total_steps: int
    warmup_steps: int = 30
    decay: float = 0.6

    def __call__(self, update: int) -> float:
        rise = (update + 1) / max(self.warmup_steps, 1)
        fall = (self.total_steps - update) / max(self.decay * self.total_steps, 1)
        return max(min(rise, fall, 1.0), 0.0)


class OptimizerStep:
    """An optimiser with all that surrounds its step, under one ``state_dict``.

    Args:
        optimizer: any PyTorch optimiser.
        schedule: maps the number of updates so far to a factor on each group's first learning rate. Leave it out to
            drive the rate with a handler.
        accumulation_steps: batches for each update. They count by their number of samples.
        max_grad_norm: the norm at which gradients are clipped.
        ema_decay: the decay of the weights' average. It starts lower, so that early weights are soon forgotten.

    Example::

        step = OptimizerStep(torch.optim.AdamW(unet.parameters(), 1e-3), max_grad_norm=1.0, ema_decay=0.99)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        schedule: Callable[[int], float] | None = None,
        accumulation_steps: int = 1,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
    ) -> None:
        if accumulation_steps < 1:
            raise UserError(f"accumulation_steps is {accumulation_steps}. Give 1 or more.")
        self.optimizer, self.schedule, self.accumulation_steps = optimizer, schedule, accumulation_steps
        self.max_grad_norm, self.ema_decay = max_grad_norm, ema_decay
        self.parameters: list[Tensor] = [
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        self.average: list[Tensor] = []
        self.updates = 0
        self.grad_norm = 0.0
        self.loss: float | None = None  # The last step's mean, which handlers can read without waiting for the device.
        self.set_to_none = True
        self._first_rates = [group["lr"] for group in optimizer.param_groups]
        self._samples = self._expected_samples = 0
        self._loss_sum = torch.zeros(())

    def bind(self, device: torch.device, *, loss_scaling: bool) -> None:
        """Called by the trainer once the parameters are on ``device``."""
        self.scaler = torch.amp.GradScaler(device.type, enabled=loss_scaling)
        self.average = [parameter.detach().clone() for parameter in self.parameters] if self.ema_decay else []

    @property
    def has_gradients(self) -> bool:
        return self._samples > 0

    def backward(self, loss: Tensor, samples: int) -> None:
        """Add the gradient of a batch's mean loss."""
        if not self._samples:
            self.optimizer.zero_grad(set_to_none=self.set_to_none)
            self._expected_samples, self._loss_sum = samples * self.accumulation_steps, torch.zeros(())
        self._samples += samples
        self._loss_sum = self._loss_sum + loss.detach()
        self.scaler.scale(loss * (samples / self._expected_samples)).backward()

    def step(self) -> Outcome:
        """Update, unless any rank's loss or gradient is not finite. It waits for the device once."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if self._samples != self._expected_samples:
            multiply_all(gradients, self._expected_samples / self._samples)
        batches, self._samples = self.accumulation_steps * self._samples / max(self._expected_samples, 1), 0
        self.scaler.unscale_(self.optimizer)
        total = torch.nn.utils.get_total_norm(gradients)
        norm, loss_sum = torch.stack([total, self._loss_sum.to(total.device).reshape(())]).tolist()
        self.loss = loss_sum / (batches or 1)
        fault = distributed.highest(int(not math.isfinite(norm)) if math.isfinite(loss_sum) else 2, total.device)
        if fault:
            overflow = fault == 1 and self.scaler.is_enabled() and self.scaler.get_scale() > 1
            self.scaler.update(None if overflow else self.scaler.get_scale())
            self.optimizer.zero_grad()
            return Outcome.OVERFLOW if overflow else Outcome.NOT_FINITE
        self.grad_norm = norm
        if self.max_grad_norm and self.grad_norm > self.max_grad_norm:
            multiply_all(gradients, self.max_grad_norm / self.grad_norm)
        if self.schedule is not None:
            for group, rate in zip(self.optimizer.param_groups, self._first_rates, strict=True):
                group["lr"] = rate * self.schedule(self.updates)
        self.optimizer.step()
        self.scaler.update()
        self.updates += 1
        if self.average and self.ema_decay:
            with torch.no_grad():
                decay = min(self.ema_decay, self.updates / (self.updates + 9))
                lerp_all(self.average, self.parameters, 1 - decay)
        return Outcome.UPDATED

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block the network has its EMA weights, if there are any."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def adopt_average(self, parameters: Iterable[Tensor]) -> None:
        """Set these parameters to their EMA for good."""
        chosen = set(parameters)
        for parameter, average in zip(self.parameters, self.average, strict=False):
            if parameter in chosen:
                parameter.copy_(average)

    def _swap(self) -> None:
        for parameter, average in zip(self.parameters, self.average, strict=False):
            parameter.data, average.data = average.data, parameter.data

    def _match_layouts(self) -> None:
        """Fused optimisers need a kernel's moments laid out as it is, and a checkpoint may be from another device."""
        for parameter in self.parameters:
            moments = self.optimizer.state.get(parameter, {})
            for name, value in moments.items():
                if isinstance(value, Tensor) and value.ndim == 5 and value.shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "average": self.average,
            "updates": self.updates,
        }
        if self._samples:
            gradients = [parameter.grad for parameter in self.parameters]
            state["pending"] = [self._samples, self._expected_samples, self._loss_sum, gradients]
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self._match_layouts()
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for average, saved in zip(self.average, state["average"], strict=True):
            average.copy_(saved)
        self.updates, self._samples = state["updates"], 0
        if "pending" in state:
            self._samples, self._expected_samples, loss_sum, gradients = state["pending"]
            self._loss_sum = loss_sum.cpu()
            for parameter, saved in zip(self.parameters, gradients, strict=True):
                parameter.grad = None if saved is None else torch.empty_like(parameter).copy_(saved)
