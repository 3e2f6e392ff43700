"""How a real latent changes when it is sampled again with other covariates or text.

The latent is inverted exactly: its path to noise is the straight mixture of the two, and each step keeps the residual
between that path and the network's prediction for the scan's own values. Sampling again with those residuals leaves
only the difference of two predictions to integrate, so equal values give a change of exactly zero.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from monai_gen.diffusion.process import Process
from monai_gen.inferers.sampler import Sampler
from monai_gen.networks import Guided
from monai_gen.networks.conditioned import EARLY, Conditions
from monai_gen.networks.conditioners.base import Batch
from monai_gen.utils.devices import autocast

# A change that varies by this many of the latent's deviations among neighbours is a new structure.
_NEW_STRUCTURE = 0.5


def _local_mean(x: Tensor) -> Tensor:
    for axis in range(2, x.ndim):
        x = torch.cat([x.narrow(axis, 0, 1), x, x.narrow(axis, -1, 1)], axis).unfold(axis, 3, 1).mean(-1)
    return x


@dataclass(frozen=True)
class _Change:
    """Stands for the network in a sampler whose state is the change. Every process is linear, so that is allowed."""

    guided: Guided
    latent: Tensor
    noise: Tensor
    own: Conditions

    @property
    def process(self) -> Process:
        return self.guided.process

    def __call__(self, change: Tensor, timesteps: Tensor, wanted: Conditions) -> Tensor:
        noisy, true = (of(self.latent, self.noise, timesteps) for of in (self.process.add_noise, self.process.target))
        # The residual is dropped where a structure has gone, or its outline would stay. An even shift keeps detail.
        variance = (_local_mean(change.square()) - _local_mean(change).square()).mean(1, keepdim=True).clamp(min=0)
        scale = _NEW_STRUCTURE * torch.maximum(*self.process.mixture(timesteps[:1]))
        before = torch.lerp(self.guided(noisy, timesteps, self.own), true, 1 - torch.exp(-variance / scale**2))
        return self.guided(noisy + change, timesteps, wanted) - before


def latent_change(
    sampler: Sampler,
    guided: Guided,
    latent: Tensor,
    noise: Tensor,
    batches: tuple[Batch, Batch],
    *,
    guidance: Mapping[str, float],
    precision: str = "auto",
) -> Tensor:
    """What to add to a normalised latent, on the denoiser's device.

    Args:
        batches: the conditions with the scan's own values, and those with the wanted ones.
        guidance: a covariate or a sentence is guided away from the scan's own value, and not from none, so that only
            what differs is strengthened. Any other scale applies to both predictions.
    """
    device, scales = next(guided.parameters()).device, guided.by_name(guidance)
    own, wanted = ({key: x.to(device) if isinstance(x, Tensor) else x for key, x in b.items()} for b in batches)
    readers = {name: item for name, item in guided.conditioners.items() if item.columns}
    shared = {name: scale for name, scale in scales.items() if name not in readers} | {EARLY: guidance.get(EARLY, 1)}
    with torch.no_grad(), autocast(precision, device):
        conditions = guided.prepare(wanted, shared)
        guides = [
            (scales[name], conditions.inputs | guided.embedded(guided.keyed(name, reader(own))))
            for name, reader in readers.items()
            if scales.get(name, 1) not in (0, 1)
            and any(own["fields"][c] != wanted["fields"][c] for c in reader.columns)
        ]
        network = _Change(guided, latent.to(device), noise.to(device), guided.prepare(own, shared))
        return sampler(
            torch.zeros_like(network.noise), network, replace(conditions, guides=[*conditions.guides, *guides])
        )
