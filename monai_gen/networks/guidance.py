"""Sampling from a trained network with guidance."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monai_gen.diffusion.student import StudentProcess
from monai_gen.errors import UserError
from monai_gen.networks.conditioned import EARLY, Conditioned, Conditions, cannot_guide
from monai_gen.networks.conditioners.base import Batch, Inputs
from monai_gen.networks.stacking import MAX_STACKED_VOXELS, layout, stacked
from monai_gen.utils.compiling import compiled
from monai_gen.utils.device_memory import is_out_of_memory

logger = logging.getLogger(__name__)


def _run(network: Callable[..., Tensor], noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
    return network(noisy, timesteps, inputs)


def _run_compiled(network: Callable[..., Tensor], noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
    # Later steps would otherwise have the prediction's layout, and take a graph of their own.
    return compiled(_run)(network, noisy.contiguous(), timesteps, inputs)


class Guided(nn.Module):
    """What an inferer is given: a denoiser or token model, with guidance. Its other attributes are the network's.

    Args:
        network: the denoiser or token model.
        compile: call a denoiser through ``torch.compile``. Each shape of latent is compiled once, for every solver,
            number of steps and guidance scale.

    Example::

        guided = Guided(denoiser)
        latent = Sampler()(noise, guided, guided.prepare({"label": label}, {"mask": 2}))
    """

    def __init__(self, network: Conditioned, *, compile: bool = False) -> None:
        super().__init__()
        self.network: Any = network
        self._max_stacked_voxels, self._run = MAX_STACKED_VOXELS, _run_compiled if compile else _run

    def __getattr__(self, name: str) -> Any:
        network = super().__getattr__("network")
        return network if name == "network" else getattr(network, name)

    @property
    def _is_student(self) -> bool:
        return isinstance(getattr(self.network, "process", None), StudentProcess)

    def can_guide(self, name: str) -> bool:
        """Whether ``name`` is a conditioner, a kind of conditioner, or ``early`` for a model with an early U-Net."""
        if name == EARLY:
            return self._is_student or getattr(self.network, "early_unet", None) is not None
        return bool(self.network.by_name({name: 1}))

    def check_guidance(self, guidance: Mapping[str, float]) -> None:
        """A student has its teacher's scales in its weights, so refuse any others."""
        for key, scale in guidance.items() if self._is_student else ():
            for name in [key] if key == EARLY else self.network.by_name({key: scale}):
                self.network.process.check_guidance(name, scale, setting=f"{key}_guidance")

    @torch.no_grad()
    def prepare(self, batch: Batch, guidance: Mapping[str, float] | None = None) -> Conditions:
        """Do once what does not depend on the noise level. ``guidance`` has a scale by conditioner; 0 and 1 are off."""
        self.network.check_batch(batch)
        network, scales = self.network, self._scales_to_apply(guidance or {})
        given = {name: conditioner(batch) for name, conditioner in network.conditioners.items()}
        inputs = network.embedded(
            {key: value for name, own in given.items() for key, value in network.keyed(name, own).items()}
        )
        guides = []
        for name, scale in network.by_name(scales).items():
            changed: Inputs = {}
            for nulled in (name, *(other for other in network.also_nulled.get(name, ()) if other in given)):
                null = network.conditioners[nulled].opposite(batch, given[nulled])
                if not all(torch.equal(value, given[nulled][key]) for key, value in null.items()):
                    changed |= network.keyed(nulled, null)
            if changed:
                guides.append((scale, inputs | network.embedded(changed)))
        return Conditions(inputs, guides, scales.get(EARLY, 1.0))

    def _scales_to_apply(self, guidance: Mapping[str, float]) -> dict[str, float]:
        self.check_guidance(guidance)
        scales = {name: scale for name, scale in guidance.items() if scale not in (0, 1)}
        for name, scale in scales.items():
            if not self.can_guide(name):
                raise UserError(cannot_guide(name, scale))
        return {} if self._is_student else scales

    def forward(self, noisy: Tensor, timesteps: Tensor, conditions: Conditions | None = None) -> Tensor:
        """The prediction in float32. Each guide adds ``(scale - 1) * (conditional - unconditional)``."""
        conditions = conditions or Conditions()
        parts = [conditions.inputs, *(inputs for _, inputs in conditions.guides)]
        together = self._predict_together(noisy, timesteps, parts)
        predictions = iter(together or (self._run(self.network, noisy, timesteps, inputs) for inputs in parts))
        prediction = conditional = next(predictions)
        for (scale, _), unconditional in zip(conditions.guides, predictions, strict=True):
            prediction = prediction + (scale - 1) * (conditional - unconditional)
        if conditions.early_scale != 1:
            early = self._run(self.network.predict_early, noisy, timesteps, conditions.inputs)
            prediction = prediction + (conditions.early_scale - 1) * (conditional - early)
        return prediction

    def _predict_together(self, noisy: Tensor, timesteps: Tensor, parts: Sequence[Inputs]) -> Sequence[Tensor] | None:
        """The prediction for each set of inputs from one call, or None where they take a call each."""
        count, voxels = len(parts), len(parts) * len(noisy) * noisy.shape[2:].numel()
        # A CPU gains nothing from a batch, and would round differently.
        if count == 1 or noisy.device.type == "cpu" or voxels > self._max_stacked_voxels:
            return None
        layouts = {layout(inputs, len(noisy)) for inputs in parts}
        if len(layouts) > 1 or None in layouts:
            return None
        try:
            times = timesteps.expand(len(noisy)).repeat(count)
            return self._run(self.network, torch.cat([noisy] * count), times, stacked(parts)).chunk(count)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._max_stacked_voxels = voxels - 1
        logger.warning("The device %s ran out of memory. Guidance at this size now takes separate calls.", noisy.device)
        return None
