"""The ``model`` of the bundles."""

from monai_gen.weights.families import autoencoder, controlnet, diffusion, distillation, mask_model, tokens
from monai_gen.weights.run_model import RunModel


class ModelInTraining(RunModel):
    """A run's model folder with every family's start and save as methods, such as ``@model.start_unet``."""

    start_autoencoder = autoencoder.start_autoencoder
    save_autoencoder = autoencoder.save_autoencoder
    save_latent_statistics = autoencoder.save_latent_statistics

    base_autoencoder = distillation.base_autoencoder
    start_light_autoencoder = distillation.start_light_autoencoder
    save_light_autoencoder = distillation.save_light_autoencoder

    start_concatenated_mask = diffusion.start_concatenated_mask
    start_augmentation_code = diffusion.start_augmentation_code
    start_unet = diffusion.start_unet
    start_process = diffusion.start_process
    start_conditioners = diffusion.start_conditioners
    save_unet = diffusion.save_unet

    added_body_label = controlnet.added_body_label
    start_mask_conditioner = controlnet.start_mask_conditioner
    start_control_conditioners = controlnet.start_control_conditioners
    controlnet_process = controlnet.controlnet_process
    start_controlnet = controlnet.start_controlnet
    save_controlnet = controlnet.save_controlnet

    start_mask_model = mask_model.start_mask_model
    save_mask_model = mask_model.save_mask_model

    start_token_model = tokens.start_token_model
    save_token_model = tokens.save_token_model
