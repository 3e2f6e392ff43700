"""From losses to a weight update: accumulation, loss scaling, the finite check, clipping, the schedule and the EMA."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from monai_gen import distributed
from monai_gen.engines.attempts import READ_INTERVAL, Attempt, Outcome, read_attempts
from monai_gen.engines.muon import Muon
from monai_gen.errors import UserError
from monai_gen.utils.devices import send
from monai_gen.utils.internals import copy_all, lerp_all, multiply_all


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

    With an optimiser from ``make_optimizer``, or Adam or AdamW with ``fused=True``, the device itself skips an update
    that is not finite. With any other, and on Apple's GPUs, the host waits in each step to decide that.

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
        self.set_to_none = True
        self._first_rates = [group["lr"] for group in optimizer.param_groups]
        self._samples = self._expected_samples = 0
        self._loss_sum = torch.zeros(())
        self._updates, self._grad_norm = 0, 0.0
        self._loss: float | None = None
        self._unread: list[Attempt] = []

    def bind(self, device: torch.device, *, loss_scaling: bool) -> None:
        """Called by the trainer once the parameters are on ``device``."""
        self.scaler = torch.amp.GradScaler(device.type, enabled=loss_scaling)
        self.average = [parameter.detach().clone() for parameter in self.parameters] if self.ema_decay else []

    @property
    def has_gradients(self) -> bool:
        return self._samples > 0

    @property
    def updates(self) -> int:
        """The number of steps that changed the weights. Reading it waits for the device."""
        self._catch_up()
        return self._updates

    @property
    def grad_norm(self) -> float:
        """The gradient's norm in the last update, before clipping. Reading it waits for the device."""
        self._catch_up()
        return self._grad_norm

    @property
    def loss(self) -> float | None:
        """The mean loss of the latest step that the host has read, up to ten steps ago. It never waits."""
        return next((own.loss for own in reversed(self._unread) if own.outcome is not None), self._loss)

    def _catch_up(self) -> None:
        """Learn from the device what became of the steps so far."""
        read_attempts(self._unread)
        for attempt in self._unread:
            self._loss = attempt.loss
            if attempt.outcome is Outcome.UPDATED:
                self._updates, self._grad_norm = self._updates + 1, attempt.grad_norm
        if any(attempt.outcome is not Outcome.UPDATED for attempt in self._unread):
            self._set_rates(self._weights_of_update(max(self._updates - 1, 0))[1:])  # They were shown too far on.
        self._unread = []

    def backward(self, loss: Tensor, samples: int) -> None:
        """Add the gradient of a batch's mean loss."""
        if not self._samples:
            self.optimizer.zero_grad(set_to_none=self.set_to_none)
            self._expected_samples, self._loss_sum = samples * self.accumulation_steps, torch.zeros(())
        self._samples += samples
        self._loss_sum = self._loss_sum + loss.detach()
        self.scaler.scale(loss * (samples / self._expected_samples)).backward()

    def step(self) -> Attempt:
        """Update, unless any rank's loss or gradient is not finite."""
        if self._unread and (self._unread[-1].outcome is not None or len(self._unread) >= READ_INTERVAL):
            self._catch_up()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if self._samples != self._expected_samples:
            multiply_all(gradients, self._expected_samples / self._samples)
        batches, self._samples = self.accumulation_steps * self._samples / max(self._expected_samples, 1), 0
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.get_total_norm(gradients).float()
        loss = self._loss_sum.to(norm).reshape(()) / (batches or 1)
        outcome = self._judge(loss, norm)
        if self.max_grad_norm and (not norm.is_cpu or norm > self.max_grad_norm):  # Only a CPU can look for free.
            multiply_all(gradients, (self.max_grad_norm / norm).clamp(max=1))
        attempt = Attempt(torch.stack([outcome, norm, loss]))
        if self._skips_by_itself and norm.device.type != "mps":
            self._update_on_device((outcome != Outcome.UPDATED).float())
        else:
            read_attempts([attempt])
            if attempt.outcome is Outcome.UPDATED:
                ema_weight, *rates = self._weights_of_update(self.updates)
                self._update(ema_weight, rates)
        self._unread.append(attempt)
        return attempt

    @property
    def _skips_by_itself(self) -> bool:
        """A subclass may have a step of its own that ignores ``found_inf``."""
        return type(self.optimizer) in (Adam, AdamW, Muon) and all(own["fused"] for own in self.optimizer.param_groups)

    def _judge(self, loss: Tensor, norm: Tensor) -> Tensor:
        """The ``Outcome`` that all ranks agree on, as a float on the device. It also moves the loss scale."""
        outcome = torch.where(loss.isfinite(), (~norm.isfinite()).float(), float(Outcome.NOT_FINITE))
        distributed.keep_highest(outcome)
        scale = self.scaler.scale(torch.ones_like(norm))
        # An overflow is routine only while there is a loss scale to lower.
        outcome = outcome.masked_fill((outcome > 0) & (scale <= 1), Outcome.NOT_FINITE)
        if self.scaler.is_enabled():
            self.scaler.update()
            following = self.scaler.scale(torch.ones_like(norm))
            self.scaler.update(torch.where(outcome == Outcome.NOT_FINITE, scale, following))
        return outcome

    def _weights_of_update(self, number: int) -> list[float]:
        """The new weights' share of the EMA, and then each group's learning rate if there is a schedule."""
        ema_weight = 1 - min(self.ema_decay or 0, (number + 1) / (number + 10))
        return [ema_weight, *(rate * self.schedule(number) for rate in self._first_rates if self.schedule is not None)]

    def _update_on_device(self, skipped: Tensor) -> None:
        """Only the device knows how many of the unread steps were updates. It picks its row among all that may hold."""
        rows = [self._weights_of_update(self._updates + made) for made in range(len(self._unread) + 1)]
        table = send(torch.tensor(rows), skipped.device)
        if self._unread:
            made = torch.stack([attempt.figures for attempt in self._unread])[:, 0] == Outcome.UPDATED
            table = table.index_select(0, made.sum(0, keepdim=True))
        ema_weight, *rates = table[0]
        vars(self.optimizer)["found_inf"] = skipped  # As ``GradScaler`` tells a fused optimiser.
        try:
            self._update(ema_weight * (1 - skipped), rates)
        finally:
            del vars(self.optimizer)["found_inf"]
            self._set_rates(rows[-1][1:])  # Handlers and checkpoints expect numbers.

    def _update(self, ema_weight: float | Tensor, rates: Iterable[float | Tensor]) -> None:
        self._set_rates(rates)
        self.optimizer.step()
        if self.average:
            with torch.no_grad():
                lerp_all(self.average, self.parameters, ema_weight)

    def _set_rates(self, rates: Iterable[float | Tensor]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate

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
        if pairs := [pair for pair in zip(self.parameters, self.average, strict=False) if pair[0] in chosen]:
            copy_all(*zip(*pairs, strict=True))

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
        self._catch_up()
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
        self._updates, self._samples, self._unread = state["updates"], 0, []
        if "pending" in state:
            self._samples, self._expected_samples, loss_sum, gradients = state["pending"]
            self._loss_sum = loss_sum.cpu()
            for parameter, saved in zip(self.parameters, gradients, strict=True):
                parameter.grad = None if saved is None else torch.empty_like(parameter).copy_(saved)
