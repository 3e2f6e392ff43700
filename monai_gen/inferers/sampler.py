"""The inferer that bundles declare."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from monai_gen.devices import autocast
from monai_gen.diffusion import SOLVERS, Process, StudentProcess, solve
from monai_gen.diffusion.solvers import Solver
from monai_gen.errors import UserError
from monai_gen.inferers.reuse import REUSABLE, ReusingDenoiser
from monai_gen.networks.conditioned import Conditioned
from monai_gen.networks.guidance import Guided


class Sampler(Inferer):
    """``sampler(noise, denoiser, conditions)`` returns the clean latent, with no randomness of its own.

    Args:
        num_steps: network calls, not counting guidance.
        solver: ``euler`` (first order; DDIM for a DDPM model), ``multistep`` (second order), ``tapered`` (that, with
            shorter steps at both ends), or a function like them.
        timesteps: falling, one for each call, in place of the process's own ``num_steps``.
        callback: is given each call's index and its estimate of the clean latent.
        reuse: ``controlnet`` or ``deep`` computes the ControlNet, or that and the U-Net's lower levels, only at the
            first two calls and every ``reuse_interval``-th. It is faster, and changes the sample.
    """

    reuse: str | None = None

    def __init__(
        self,
        *,
        num_steps: int = 15,
        solver: str | Solver = "multistep",
        timesteps: Sequence[float] | None = None,
        callback: Callable[[int, Tensor], None] | None = None,
        reuse: str | None = None,
        reuse_interval: int = 2,
    ) -> None:
        _check_reuse(reuse, reuse_interval)
        if not (solver in SOLVERS or callable(solver)) or num_steps < 1:
            raise UserError(
                f"solver is '{solver}' and num_steps {num_steps}. Use {' or '.join(SOLVERS)}, and 1 or more."
            )
        self.timesteps = None if timesteps is None else torch.as_tensor(timesteps)
        self.num_steps, self.solver = num_steps if timesteps is None else len(timesteps), solver
        self.callback, self.reuse, self.reuse_interval = callback, reuse, reuse_interval

    def check(self, process: Process) -> None:
        """Refuse now what this process would refuse at the first sample."""
        process.check_sampling(num_steps=self.num_steps, solver=self.solver, timesteps=self.timesteps)
        if self.reuse and isinstance(process, StudentProcess):
            raise UserError(f"reuse is {self.reuse}, but a student's few calls have nothing in common. Unset it.")

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any, conditions: Any = None) -> Tensor:
        call = network
        if self.reuse:
            self.check(network.process)
            call = ReusingDenoiser(network, self.reuse, self.reuse_interval)

        def predict(noisy: Tensor, timesteps: Tensor) -> Tensor:
            return call(noisy, timesteps, conditions)

        options: dict[str, Any] = {"solver": self.solver, "timesteps": self.timesteps, "callback": self.callback}
        return solve(predict, network.process, inputs, num_steps=self.num_steps, **options)


def with_reuse(inferer: Callable[..., Tensor], reuse: str | None, *, interval: int = 2) -> Callable[..., Tensor]:
    """A copy of a ``Sampler`` with this ``reuse``, or for None the inferer itself."""
    if reuse is None:
        return inferer
    if not isinstance(inferer, Sampler):
        raise UserError(
            f"reuse is {reuse}, which needs a Sampler, and inferer is a {type(inferer).__name__}. Unset it."
        )
    _check_reuse(reuse, interval)
    reusing = copy.copy(inferer)
    reusing.reuse, reusing.reuse_interval = reuse, interval
    return reusing


def _check_reuse(reuse: str | None, interval: int) -> None:
    if reuse not in (None, *REUSABLE) or interval < 1:
        raise UserError(
            f"reuse is '{reuse}' and reuse_interval {interval}. Use {' or '.join(REUSABLE)}, and 1 or more."
        )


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
