"""Solvers for every process.

Divided by ``alpha + sigma``, any process is a straight flow ``y = (1 - tau)*x0 + tau*eps`` with
``tau = sigma / (alpha + sigma)``, so sampling integrates ``dy/dtau = eps - x0`` down to ``tau = 0``.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from monai_gen.diffusion.process import Process
from monai_gen.errors import UserError

# slope(position, index) is dy/dtau at taus[index], for one network call.
Slope = Callable[[Tensor, int], Tensor]
Solver = Callable[[Slope, Tensor, Sequence[float]], Tensor]


def euler(slope: Slope, position: Tensor, taus: Sequence[float]) -> Tensor:
    """First order: Euler's method for a flow, and DDIM for a discrete process."""
    for index, (tau, following) in enumerate(pairwise(taus)):
        position = position + (following - tau) * slope(position, index)
    return position


def multistep(slope: Slope, position: Tensor, taus: Sequence[float]) -> Tensor:
    """Second order: Adams-Bashforth steps, each corrected to the trapezoid rule once the slope at its end is known."""
    previous: tuple[Tensor, Tensor, float] | None = None
    for index, (tau, following) in enumerate(pairwise(taus)):
        direction = own = slope(position, index)
        step = following - tau
        if previous is not None:
            last_position, last_slope, last_step = previous
            position = last_position + last_step * (last_slope + own) / 2
            direction = torch.lerp(own, last_slope, -step / (2 * last_step))
        if step != 0:
            previous = position, own, step
        position = position + step * direction
    return position


def _tapered(timesteps: Tensor) -> Tensor:
    """As many timesteps, with steps half as long at both ends."""
    even = np.linspace(0, 1, len(timesteps) + 1)
    wanted = (even + (1 - np.cos(np.pi * even)) / 2)[:-1] / 2
    moved = torch.from_numpy(np.interp(wanted, even, [*timesteps.tolist(), 0]))
    return (moved if timesteps.is_floating_point() else moved.round()).to(timesteps.dtype)


_BY_NAME: dict[str, Solver] = {"euler": euler, "multistep": multistep, "tapered": multistep}
SOLVERS = tuple(_BY_NAME)


def solve(
    predict: Callable[[Tensor, Tensor], Tensor],
    process: Process,
    noise: Tensor,
    *,
    num_steps: int | None = None,
    solver: str | Solver = "multistep",
    timesteps: Tensor | None = None,
    callback: Callable[[int, Tensor], None] | None = None,
) -> Tensor:
    """Turn (B, C, X, Y, Z) noise into a clean sample, with calls of ``predict(noisy, timesteps)``.

    Args:
        num_steps: the number of calls, at the process's own timesteps.
        solver: a name, or a function like ``euler``. One that draws noise brings its own generator.
            ``tapered`` is ``multistep`` with the process's timesteps drawn towards both ends.
        timesteps: falling, one for each call, in place of ``num_steps``.
        callback: a function that is given each call's index and its estimate of the clean sample.
    """
    if isinstance(solver, str) and solver not in SOLVERS:
        raise UserError(f"solver is '{solver}'. Use {' or '.join(SOLVERS)}.")
    process.check_sampling(solver=solver, timesteps=timesteps)
    if timesteps is None:
        if num_steps is None:
            raise UserError("Give num_steps or timesteps.")
        timesteps = process.sampling_timesteps(num_steps, noise.shape[2:])
        timesteps = _tapered(timesteps) if solver == "tapered" else timesteps
    alpha, sigma = process.mixture(timesteps)
    norms, taus, times = (alpha + sigma).tolist(), (sigma / (alpha + sigma)).tolist(), timesteps.to(noise.device)

    def slope(position: Tensor, index: int) -> Tensor:
        noisy, batch_timesteps = position * norms[index], times[index].expand(len(noise))
        clean, eps = process.split(predict(noisy, batch_timesteps), noisy, batch_timesteps)
        if callback is not None:
            callback(index, clean)
        return eps - clean

    return (_BY_NAME[solver] if isinstance(solver, str) else solver)(slope, noise.float() / norms[0], [*taus, 0.0])
