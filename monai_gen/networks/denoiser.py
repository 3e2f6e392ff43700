"""The U-Net, its conditioners and an optional ControlNet: the one network that training and sampling call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from monai.networks.schedulers import Scheduler
from torch import Tensor, nn

from monai_gen.diffusion import Process, process_for
from monai_gen.errors import UserError
from monai_gen.networks.conditioners import Batch, Conditioner, Inputs, conditioners_for
from monai_gen.networks.fast import accelerate, freeze
from monai_gen.networks.initialization import require_trained
from monai_gen.networks.mask_embedding import EmbeddedControl

_CONTROLNET_INPUTS = ("context", "class_labels")


@dataclass(frozen=True)
class Conditions:
    """Network inputs, ready for many steps. ``guides`` pairs a guidance scale with inputs that lack one condition."""

    inputs: Inputs = field(default_factory=dict)
    guides: Sequence[tuple[float, Inputs]] = ()


class Denoiser(nn.Module):
    """Predicts the process's target from a noisy latent. With a ControlNet, the U-Net is frozen.

    Args:
        scheduler: a MONAI scheduler, or a process.
        conditioners: by default, one for each optional input of the U-Net.
        activation_checkpointing: recompute each block in the backward pass, to save memory.
    """

    def __init__(
        self,
        unet: nn.Module,
        scheduler: Scheduler | Process,
        *,
        conditioners: Sequence[Conditioner] | None = None,
        controlnet: nn.Module | None = None,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.process = process_for(scheduler)
        self.unet: Any = accelerate(unet, checkpointing=activation_checkpointing)
        self.controlnet: Any = controlnet and accelerate(controlnet, checkpointing=activation_checkpointing)
        chosen = conditioners_for(unet) if conditioners is None else conditioners
        self.conditioners: Any = nn.ModuleDict({conditioner.name: conditioner for conditioner in chosen})
        if controlnet is not None:
            require_trained(unet)
            freeze(unet)

    @property
    def stride(self) -> int:
        """What each axis of a latent must be a multiple of."""
        return 2 ** (len(self.unet.block_out_channels) - 1)

    @property
    def latent_channels(self) -> int:
        return self.unet.out_channels

    def train(self, mode: bool = True) -> "Denoiser":
        super().train(mode)
        if self.controlnet is not None:
            self.unet.eval()
        return self

    def inputs(self, batch: Batch, dropped: Mapping[str, Sequence[bool]] | None = None) -> Inputs:
        """Every conditioner's inputs. ``dropped[name][i]`` gives sample ``i`` that conditioner's null value."""
        inputs: Inputs = {}
        for name, conditioner in self.conditioners.items():
            own = conditioner(batch)
            if rows := [row for row, drop in enumerate((dropped or {}).get(name, ())) if drop]:
                own = {key: value.clone() for key, value in own.items()}
                for key, null in conditioner.null({key: value[rows] for key, value in own.items()}).items():
                    own[key][rows] = null
            inputs |= own
        return inputs

    @torch.no_grad()
    def prepare(self, batch: Batch, guidance: Mapping[str, float] | None = None) -> Conditions:
        """Do once what does not depend on the noise level. ``guidance`` has a scale by conditioner; 0 and 1 are off."""
        raw = self.inputs(batch)
        inputs, guides = self._embedded(raw), []
        for name, scale in (guidance or {}).items():
            if scale in (0, 1):
                continue
            if name not in self.conditioners:
                raise UserError(f"{name}_guidance is {scale}, but this model is not sampled with a {name}. Unset it.")
            null = self.conditioners[name].null(self.conditioners[name](batch))
            if not all(torch.equal(value, raw[key]) for key, value in null.items()):
                guides.append((scale, inputs | self._embedded(null)))
        return Conditions(inputs, guides)

    def _embedded(self, inputs: Inputs) -> Inputs:
        if "control" not in inputs:
            return inputs
        return inputs | {"control": EmbeddedControl(self.controlnet.controlnet_cond_embedding(inputs["control"]))}

    def forward(self, noisy: Tensor, timesteps: Tensor, conditions: Conditions | Inputs | None = None) -> Tensor:
        """The prediction in float32. Each guide adds ``(scale - 1) * (conditional - unconditional)``."""
        conditions = conditions if isinstance(conditions, Conditions) else Conditions(conditions or {})
        prediction = conditional = self._predict(noisy, timesteps, conditions.inputs)
        for scale, inputs in conditions.guides:
            prediction = prediction + (scale - 1) * (conditional - self._predict(noisy, timesteps, inputs))
        return prediction

    def _predict(self, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        inputs = dict(inputs)
        if (control := inputs.pop("control", None)) is not None:
            shared = {key: inputs[key] for key in _CONTROLNET_INPUTS if key in inputs}
            down, middle = self.controlnet(noisy, timesteps, control, **shared)
            inputs |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return self.unet(noisy, timesteps, **inputs).float()
