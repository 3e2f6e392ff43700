"""Calls an untrained backbone once, to find what it cannot do before an autoencoder has trained for it."""

from collections.abc import Sequence

import torch

from monai_gen.errors import UserError
from monai_gen.exchange.probes import control_input, has_known_inputs, latent_shape, stored_inputs
from monai_gen.networks.denoiser import controlled_prediction
from monai_gen.networks.protocols import MonaiUNet
from monai_gen.utils.seeding import seeded
from monai_gen.weights import ModelFolder


def check_backbone(model: ModelFolder, patch_size: Sequence[int] | None) -> None:
    """Run the stored backbone on a small latent, or on a training patch's if it takes no other size."""
    architecture = model.stored("unet").architecture
    if issubclass(architecture.network_class, MonaiUNet) or not has_known_inputs(model):
        return
    small = [2 * architecture.stride] * model.manifest.spatial_dims
    if _fault(model, small) and (fault := _fault(model, latent_shape(model, patch_size))):
        raise UserError(f"The backbone {architecture.name} {fault}")


@torch.no_grad()
def _fault(model: ModelFolder, shape: Sequence[int]) -> str | None:
    unet, controlnet = model.network("unet").eval(), None
    with seeded("probe"):
        inputs = stored_inputs(model, unet, shape)
        if model.has("controlnet") and not model.manifest.control_conditioners:
            controlnet = model.network("controlnet")
            inputs["control"] = control_input(controlnet, shape)
        given = ", ".join(f"{name} {tuple(value.shape)}" for name, value in inputs.items())
        try:
            output = controlled_prediction(unet, controlnet, inputs.pop("x"), inputs.pop("timesteps"), inputs)
        except Exception as error:  # It is the user's code.
            return f"fails on {given}, with {type(error).__name__}: {error}"
    wanted = (1, model.latent_channels(), *shape)
    if (found := tuple(output.shape) if isinstance(output, torch.Tensor) else None) != wanted:
        returned = f"a {type(output).__name__}" if found is None else f"the shape {found}"
        return f"returns {returned} for {given}. It must return a tensor of the latent's shape, {wanted}."
    return None
