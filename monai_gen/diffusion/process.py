"""Noise processes: ``noisy = alpha*x0 + sigma*eps`` and ``target = a*x0 + b*eps``.

A *level* runs from 0 (clean) to 1 (noise). A *timestep* is what the networks are given for it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from monai.networks.schedulers import RFlowScheduler, Scheduler
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt
from torch import Tensor

from monai_gen.errors import UserError
from monai_gen.utils.devices import send

_DRAWING_OF_LEVELS = {"base_voxels", "shift", "logit_normal", "whole_timesteps"}


def shift_levels(levels: Tensor, ratio: float) -> Tensor:
    """Move levels towards noise, dividing the signal-to-noise amplitude of a flow by ``ratio``."""
    return ratio * levels / (1 + (ratio - 1) * levels)


class Process(BaseModel, ABC):
    """The algebra of training and sampling, in float32. Volumes are (B, C, X, Y, Z) and timesteps (B,)."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @abstractmethod
    def mixture(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """``alpha`` and ``sigma``, shaped as ``timesteps``."""

    @abstractmethod
    def target_weights(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """``a`` and ``b``."""

    @abstractmethod
    def timesteps(self, levels: Tensor) -> Tensor:
        """The networks' time input at these levels."""

    @abstractmethod
    def levels(self, timesteps: Tensor) -> Tensor:
        """The inverse of ``timesteps``."""

    def training_levels(self, uniform: Tensor, shape: Sequence[int]) -> Tensor:
        """Turn uniform draws into training levels for latents of the spatial size ``shape``."""
        return uniform

    @abstractmethod
    def sampling_timesteps(self, num_steps: int, shape: Sequence[int]) -> Tensor:
        """Falling timesteps, one for each network call. The last step goes on to the clean sample."""

    def check_sampling(self, *, num_steps: int | None = None, solver: Any = None, timesteps: Any = None) -> None:
        """Refuse a way of sampling that the networks were not trained for. Only a student has any."""

    def check_fits(self, trained: "Process", owner: str) -> None:
        """Refuse this process, which is ``owner``'s, for a U-Net that has learnt the target of another."""
        own, other = (item.model_dump(exclude=_DRAWING_OF_LEVELS) for item in (self, trained))
        if differing := [key for key in own if own[key] != other.get(key)]:
            raise UserError(
                f"The {owner}'s scheduler differs from the one that the U-Net was trained with, in its {differing[0]}. "
                "Only the drawing of noise levels may differ. Use the U-Net's scheduler, or train the U-Net with this "
                "one."
            )

    def _coefficients(self, timesteps: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor | float, Tensor | float]:
        alpha, sigma = self.mixture(timesteps.to(like.device).reshape(-1, *[1] * (like.ndim - 1)))
        return alpha, sigma, *self.target_weights(alpha, sigma)

    def add_noise(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        alpha, sigma, _, _ = self._coefficients(timesteps, clean)
        return alpha * clean.float() + sigma * noise.float()

    def target(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        _, _, a, b = self._coefficients(timesteps, clean)
        return a * clean.float() + b * noise.float()

    def split(self, prediction: Tensor, noisy: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """The ``x0`` and ``eps`` that a prediction implies, by solving the two defining equations."""
        alpha, sigma, a, b = self._coefficients(timesteps, noisy)
        prediction = prediction.float()
        determinant = alpha * b - sigma * a
        return (b * noisy - sigma * prediction) / determinant, (alpha * prediction - a * noisy) / determinant


class FlowProcess(Process):
    """Rectified flow. With ``base_voxels``, levels shift by the cube root of the latent's voxels over it."""

    kind: Literal["flow"] = "flow"
    num_timesteps: PositiveInt = 1000
    base_voxels: PositiveInt | None = None
    shift: PositiveFloat = 1.0
    logit_normal: tuple[float, float] | None = None
    whole_timesteps: bool = False

    def mixture(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        levels = self.levels(timesteps)
        return 1 - levels, levels

    def target_weights(self, alpha: Tensor, sigma: Tensor) -> tuple[float, float]:
        return 1.0, -1.0

    def timesteps(self, levels: Tensor) -> Tensor:
        timesteps = levels.float() * self.num_timesteps
        return timesteps.floor() if self.whole_timesteps else timesteps

    def levels(self, timesteps: Tensor) -> Tensor:
        return timesteps.float() / self.num_timesteps

    def training_levels(self, uniform: Tensor, shape: Sequence[int]) -> Tensor:
        if self.logit_normal is not None:
            mean, deviation = self.logit_normal
            uniform = torch.sigmoid(mean + deviation * torch.special.ndtri(uniform))
        return self._shifted(uniform, shape)

    def sampling_timesteps(self, num_steps: int, shape: Sequence[int]) -> Tensor:
        levels = torch.linspace(1, 0, num_steps + 1, dtype=torch.float64)[:-1]
        return (self._shifted(levels, shape) * self.num_timesteps).float()

    def _shifted(self, levels: Tensor, shape: Sequence[int]) -> Tensor:
        size_ratio = (math.prod(shape) / self.base_voxels) ** (1 / len(shape)) if self.base_voxels else 1.0
        return shift_levels(levels, self.shift * size_ratio)


class DiscreteProcess(Process):
    """A variance-preserving process from a table of ``alpha**2``, as in DDPM."""

    kind: Literal["discrete"] = "discrete"
    prediction: Literal["epsilon", "sample", "v_prediction"]
    alphas_cumprod: tuple[float, ...]

    @cached_property
    def _table(self) -> Tensor:
        # An entry of exactly 0 or 1 would leave `split` without a solution.
        return torch.tensor(self.alphas_cumprod, dtype=torch.float64).clamp(1e-10, 1 - 1e-10)

    def mixture(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        # The table goes to the timesteps, since reading them would wait for their device.
        alphas, sigmas = send(torch.stack([self._table, 1 - self._table]).sqrt().float(), timesteps.device)
        return alphas[timesteps.long()], sigmas[timesteps.long()]

    def target_weights(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if self.prediction == "v_prediction":
            return -sigma, alpha
        return (0.0, 1.0) if self.prediction == "epsilon" else (1.0, 0.0)

    def timesteps(self, levels: Tensor) -> Tensor:
        count = len(self.alphas_cumprod)
        return (levels * count).long().clamp(max=count - 1)

    def levels(self, timesteps: Tensor) -> Tensor:
        return (timesteps.float() + 0.5) / len(self.alphas_cumprod)

    def sampling_timesteps(self, num_steps: int, shape: Sequence[int]) -> Tensor:
        count = len(self.alphas_cumprod)
        if num_steps > count:
            raise UserError(f"num_steps is {num_steps}, but the model was trained on {count} timesteps. Lower it.")
        # sigma grows as the root of the timestep, so quadratic spacing gives even steps near the clean end.
        remaining = torch.arange(num_steps, 0, -1, dtype=torch.float64)
        return (remaining - 1 + (count - num_steps) * (remaining / num_steps) ** 2).round().long()


def process_for(scheduler: Scheduler | Process) -> Process:
    """The process that a MONAI scheduler declares. Its ``step`` and ``clip_sample`` play no part."""
    if isinstance(scheduler, Process):
        return scheduler
    if isinstance(scheduler, RFlowScheduler):
        shifted = scheduler.use_timestep_transform
        normal = scheduler.distribution if scheduler.sample_method == "logit-normal" else None
        return FlowProcess(
            num_timesteps=scheduler.num_train_timesteps,
            base_voxels=scheduler.base_img_size_numel if shifted else None,
            shift=scheduler.transform_scale if shifted else 1.0,
            logit_normal=None if normal is None else (float(normal.loc), float(normal.scale)),
            whole_timesteps=scheduler.use_discrete_timesteps,
        )
    if isinstance(scheduler, Scheduler) and hasattr(scheduler, "prediction_type"):
        table = scheduler.alphas_cumprod.tolist()
        return DiscreteProcess.model_validate({"prediction": str(scheduler.prediction_type), "alphas_cumprod": table})
    raise UserError(
        f"scheduler is a {type(scheduler).__name__}. Declare MONAI's RFlowScheduler, DDPMScheduler, DDIMScheduler "
        "or PNDMScheduler."
    )
