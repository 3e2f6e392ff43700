"""One sampling loop for every process.

Divided by ``alpha + sigma``, any process is a straight flow ``y = (1 - tau)*x0 + tau*eps`` with
``tau = sigma / (alpha + sigma)``, so sampling integrates ``dy/dtau = eps - x0`` down to ``tau = 0``.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from monai_gen.diffusion.process import Process
from monai_gen.errors import UserError

SOLVERS = ("euler", "multistep")


def solve(
    predict: Callable[[Tensor, Tensor], Tensor], process: Process, noise: Tensor, *, num_steps: int, solver: str
) -> Tensor:
    """Turn noise into a clean sample with ``num_steps`` calls of ``predict(noisy, timesteps)``.

    ``euler`` is first order: Euler's method for a flow and DDIM for a discrete process. ``multistep`` is second order:
    an Adams-Bashforth step, corrected to the trapezoid rule once the next call has given the slope at its end.
    """
    if solver not in SOLVERS:
        raise UserError(f"solver is '{solver}'. Use {' or '.join(SOLVERS)}.")
    timesteps = process.sampling_timesteps(num_steps, noise.shape[2:])
    alpha, sigma = process.mixture(timesteps)
    norms = (alpha + sigma).tolist()
    taus = [*(sigma / (alpha + sigma)).tolist(), 0.0]

    position = noise.float() / norms[0]
    previous: tuple[Tensor, Tensor, float] | None = None
    for index, timestep in enumerate(timesteps.to(noise.device)):
        noisy, batch_timesteps = position * norms[index], timestep.expand(len(noise))
        clean, eps = process.split(predict(noisy, batch_timesteps), noisy, batch_timesteps)
        slope, step = eps - clean, taus[index + 1] - taus[index]
        direction = slope
        if previous is not None:
            last_position, last_slope, last_step = previous
            position = last_position + last_step * (last_slope + slope) / 2
            direction = torch.lerp(slope, last_slope, -step / (2 * last_step))
        if solver == "multistep" and step != 0:
            previous = position, slope, step
        position = position + step * direction
    return position
