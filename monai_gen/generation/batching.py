"""Small volumes of one shape, sampled as a batch on an accelerator."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from monai_gen.diffusion.solvers import SOLVERS
from monai_gen.inferers.sampler import Sampler
from monai_gen.networks import Denoiser, Guided
from monai_gen.networks.conditioned import Conditioned, Conditions
from monai_gen.networks.stacking import MAX_STACKED_VOXELS, conditions_layout, stacked_conditions
from monai_gen.utils.devices import autocast

_MAX_BATCH = 8


def batch_size_for(inferer: Callable[..., Tensor], denoiser: Conditioned, latent_size: Sequence[int]) -> int:
    """How many latents of this spatial size are sampled together. Free memory plays no part, so runs repeat.

    A batch rounds differently, which a CPU's samples must not show and which would make a token model draw other
    tokens. A user's own inferer, solver or callback may expect one sample, or draw noise for the whole batch.
    """
    stock = type(inferer) is Sampler and inferer.solver in SOLVERS and inferer.callback is None
    if not stock or type(denoiser) is not Denoiser or next(denoiser.parameters()).device.type == "cpu":
        return 1
    # Half, to leave room for guidance in the same call.
    return max(min(MAX_STACKED_VOXELS // 2 // math.prod(latent_size), _MAX_BATCH), 1)


def sample_latents(
    inferer: Callable[..., Tensor],
    denoiser: Guided,
    starts: Sequence[tuple[Mapping[str, Any], Tensor]],
    *,
    guidance: Mapping[str, float],
    precision: str,
) -> list[Tensor]:
    """``sample_latent`` for each batch of one sample and its noise, on the host.

    Conditioners see one sample at a time. Samples whose inputs have the same shapes then run together.
    """
    device = next(denoiser.parameters()).device
    alike: dict[Hashable, dict[int, Conditions]] = {}
    latents: dict[int, Tensor] = {}
    with torch.no_grad(), autocast(precision, device):
        for place, (batch, noise) in enumerate(starts):
            moved = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
            conditions = denoiser.prepare(moved, guidance)
            layout = conditions_layout(conditions)
            alike.setdefault(place if layout is None else (layout, noise.shape), {})[place] = conditions
        for group in alike.values():
            noise, parts = torch.cat([starts[place][1] for place in group]), list(group.values())
            conditions = stacked_conditions(parts) if len(parts) > 1 else parts[0]
            latents.update(zip(group, inferer(noise.to(device), denoiser, conditions).cpu().split(1), strict=True))
    return [latents[place] for place in range(len(starts))]
