"""The U-Net, its conditioners and an optional ControlNet: the one network that training and sampling call."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.networks.schedulers import Scheduler
from torch import Tensor, nn

from monai_gen.diffusion import Process, process_for
from monai_gen.networks.conditioned import Conditioned, Conditions, gathered
from monai_gen.networks.conditioners import Conditioner, Inputs, conditioners_for
from monai_gen.networks.fast import accelerate, freeze
from monai_gen.networks.initialization import require_trained
from monai_gen.networks.mask_embedding import EmbeddedControl

_CONTROLNET_INPUTS = ("context", "class_labels")


class Denoiser(Conditioned):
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
        self.set_conditioners(conditioners_for(unet) if conditioners is None else conditioners)
        if controlnet is not None:
            require_trained(unet)
            freeze(unet)
            self.conditioners.requires_grad_(False)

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
        channels, inputs = gathered(inputs)
        x = torch.cat([noisy, *channels], dim=1) if channels else noisy
        return controlled_prediction(self.unet, self.controlnet, x, timesteps, inputs).float()


def controlled_prediction(unet: Any, controlnet: Any, x: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
    """The U-Net's output, with the ControlNet's residuals if ``inputs`` has ``control``. Both read all of ``x``."""
    inputs = dict(inputs)
    if (control := inputs.pop("control", None)) is not None:
        down, middle = controlnet(
            x, timesteps, control, **{key: inputs[key] for key in _CONTROLNET_INPUTS if key in inputs}
        )
        inputs |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    return unet(x, timesteps, **inputs)
