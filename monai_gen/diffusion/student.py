"""The process of a few-step student: its teacher's, visited at a few fixed timesteps."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from monai_gen.diffusion.process import DiscreteProcess, FlowProcess, Process
from monai_gen.diffusion.solvers import euler
from monai_gen.errors import UserError

TeacherProcess = Annotated[FlowProcess | DiscreteProcess, Field(discriminator="kind")]

NOT_TRAINABLE = (
    "is a few-step student, whose networks jump between fixed noise levels and no longer denoise. Train from its "
    "teacher, and then run few_steps.yaml again."
)


class StudentProcess(Process):
    """One Euler step from each of ``call_timesteps`` lands where the teacher's whole sampling would be.

    A call's timestep tells where its step ends, so the networks need no further input and keep their architecture.
    ``guidance`` has the teacher's scales by conditioner, which the weights now hold.
    """

    kind: Literal["student"] = "student"
    teacher: TeacherProcess
    call_timesteps: Annotated[tuple[float, ...], Field(min_length=1)]
    guidance: dict[str, float] = {}

    def mixture(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        return self.teacher.mixture(timesteps)

    @property
    def predicts_slope_for_noise(self) -> bool:
        """At pure noise, a prediction of the noise says next to nothing of the image, so it becomes ``eps - x0``."""
        return isinstance(self.teacher, DiscreteProcess) and self.teacher.prediction == "epsilon"

    def target_weights(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor | float, Tensor | float]:
        return (-1.0, 1.0) if self.predicts_slope_for_noise else self.teacher.target_weights(alpha, sigma)

    def timesteps(self, levels: Tensor) -> Tensor:
        return self.teacher.timesteps(levels)

    def levels(self, timesteps: Tensor) -> Tensor:
        return self.teacher.levels(timesteps)

    def training_levels(self, uniform: Tensor, shape: Sequence[int]) -> Tensor:
        raise UserError(f"The model {NOT_TRAINABLE}")

    def sampling_timesteps(self, num_steps: int, shape: Sequence[int]) -> Tensor:
        self.check_sampling(num_steps=num_steps)
        return torch.tensor(self.call_timesteps)

    @property
    def taus(self) -> list[float]:
        """Where each call starts on the solvers' straight flow, and then 0."""
        alpha, sigma = self.mixture(torch.tensor(self.call_timesteps))
        return [*(sigma / (alpha + sigma)).tolist(), 0.0]

    def check_sampling(self, *, num_steps: int | None = None, solver: Any = None, timesteps: Any = None) -> None:
        own = torch.tensor(self.call_timesteps)
        student = f"this model is a student that samples in {len(own)} call(s)"
        if timesteps is not None and torch.as_tensor(timesteps).float().tolist() != own.tolist():
            raise UserError(f"timesteps are set, but {student}, at {own.tolist()} only. Unset them.")
        if num_steps not in (None, len(own)):
            raise UserError(
                f"num_steps is {num_steps}, but {student}. Unset it, or distil again with --num_calls {num_steps}."
            )
        if solver not in (None, "euler", euler):
            raise UserError(f"solver is {getattr(solver, '__name__', solver)}, but {student} of euler. Unset it.")

    def check_guidance(self, conditioner: str, scale: float, *, setting: str) -> None:
        """Refuse any scale but the one that the weights hold. 0 and 1 are both off."""
        if (scale or 1) != (held := self.guidance.get(conditioner, 1)):
            raise UserError(
                f"{setting} is {scale:g}, but this model is a student with a {conditioner} guidance of {held:g} baked "
                f"in. Unset it, or distil again with --{setting} {scale:g}."
            )
