"""The inferer that bundles declare."""

from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from monai_gen.diffusion import SOLVERS, solve
from monai_gen.errors import UserError


class Sampler(Inferer):
    """``sampler(noise, denoiser, conditions)`` returns the clean latent, with no randomness of its own.

    Args:
        num_steps: network calls, not counting guidance.
        solver: ``euler`` (first order; DDIM for a DDPM model) or ``multistep`` (second order).
    """

    def __init__(self, *, num_steps: int = 15, solver: str = "multistep") -> None:
        if solver not in SOLVERS or num_steps < 1:
            raise UserError(
                f"solver is '{solver}' and num_steps {num_steps}. Use {' or '.join(SOLVERS)}, and 1 or more."
            )
        self.num_steps, self.solver = num_steps, solver

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any, conditions: Any = None) -> Tensor:
        def predict(noisy: Tensor, timesteps: Tensor) -> Tensor:
            return network(noisy, timesteps, conditions)

        return solve(predict, network.process, inputs, num_steps=self.num_steps, solver=self.solver)
