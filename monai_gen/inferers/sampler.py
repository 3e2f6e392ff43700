"""The inferer that bundles declare."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from monai_gen.diffusion.process import Process
from monai_gen.diffusion.solvers import SOLVERS, Solver, solve
from monai_gen.errors import UserError
from monai_gen.networks.conditioned import Conditioned
from monai_gen.networks.guidance import Guided
from monai_gen.utils.devices import autocast


class Sampler(Inferer):
    """``sampler(noise, denoiser, conditions)`` returns the clean latent, with no randomness of its own.

    Args:
        num_steps: the number of network calls, not counting guidance.
        solver: ``euler`` (first order; DDIM for a DDPM model), ``multistep`` (second order), ``tapered`` (that, with
            shorter steps at both ends), or a function like them.
        timesteps: a falling timestep for each call, in place of the process's own ``num_steps``.
        callback: a function that is given each call's index and its estimate of the clean latent.

    Example::

        guided = Guided(denoiser)
        latent = Sampler(num_steps=10, solver="tapered")(noise, guided, guided.prepare({"label": label}))
    """

    def __init__(
        self,
        *,
        num_steps: int = 15,
        solver: str | Solver = "multistep",
        timesteps: Sequence[float] | None = None,
        callback: Callable[[int, Tensor], None] | None = None,
    ) -> None:
        if not (solver in SOLVERS or callable(solver)) or num_steps < 1:
            raise UserError(
                f"solver is '{solver}' and num_steps {num_steps}. Use {' or '.join(SOLVERS)}, and 1 or more."
            )
        self.timesteps = None if timesteps is None else torch.as_tensor(timesteps)
        self.num_steps, self.solver = num_steps if timesteps is None else len(timesteps), solver
        self.callback = callback

    def check(self, process: Process) -> None:
        """Refuse now what this process would refuse at the first sample."""
        process.check_sampling(num_steps=self.num_steps, solver=self.solver, timesteps=self.timesteps)

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any, conditions: Any = None) -> Tensor:
        def predict(noisy: Tensor, timesteps: Tensor) -> Tensor:
            return network(noisy, timesteps, conditions)

        options: dict[str, Any] = {"solver": self.solver, "timesteps": self.timesteps, "callback": self.callback}
        return solve(predict, network.process, inputs, num_steps=self.num_steps, **options)


def sample_latent(
    inferer: Callable[..., Tensor],
    denoiser: Conditioned | Guided,
    batch: Mapping[str, Any],
    noise: Tensor,
    *,
    guidance: Mapping[str, float] | None = None,
    precision: str = "auto",
) -> Tensor:
    """Prepare a batch's conditions once, and run the inferer on the denoiser's device."""
    guided = denoiser if isinstance(denoiser, Guided) else Guided(denoiser)
    device = next(denoiser.parameters()).device
    batch = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
    with torch.no_grad(), autocast(precision, device):
        return inferer(noise.to(device), guided, guided.prepare(batch, guidance))
