"""A model's networks in the terms of NVIDIA's network configs, which its scripts take with ``-t``."""

import json
import re
from typing import Any

from monai.utils import ensure_tuple_rep

from monai_gen.diffusion.process import DiscreteProcess, FlowProcess
from monai_gen.diffusion.student import StudentProcess
from monai_gen.errors import UserError
from monai_gen.networks import Architecture
from monai_gen.networks.adaptive_unet import AdaptiveUNet
from monai_gen.weights.maisi import variants as published
from monai_gen.weights.manifest import Manifest

_KEYS = {
    "autoencoder": "autoencoder_def",
    "unet": "diffusion_unet_def",
    "controlnet": "controlnet_def",
    "mask_autoencoder": "mask_generation_autoencoder_def",
    "mask_unet": "mask_generation_diffusion_def",
}
# NVIDIA's class for the same tensors and arguments, in its own repository.
_THEIR_CLASSES = {AdaptiveUNet.__name__: "scripts.adagn_unet.DiffusionModelUNetMaisiAdaGN"}


def as_maisi_autoencoder(architecture: Architecture) -> Architecture:
    """A 3D ``AutoencoderKL`` as MAISI's class, which names its tensors otherwise and enlarges trilinearly.

    Any other architecture is returned as it is.
    """
    arguments = dict(architecture.arguments)
    if architecture.name != "AutoencoderKL" or arguments["spatial_dims"] != 3:
        return architecture
    channels, blocks = arguments.pop("channels"), arguments["num_res_blocks"]
    arguments["use_checkpointing"] = arguments.pop("use_checkpoint", False)
    arguments["num_res_blocks"] = list(ensure_tuple_rep(blocks, len(channels)))
    return Architecture(name="AutoencoderKlMaisi", arguments=arguments | {"num_channels": channels, "num_splits": 1})


def component(architecture: Architecture) -> dict[str, Any]:
    """The network as a component of a config. No network of MAISI's takes text that a config would evaluate."""
    if re.search(r'"[$@%]', json.dumps(architecture.arguments)):
        raise UserError(f"An argument of {architecture.name} starts with $, @ or %, so it cannot go into a config.")
    return {"_target_": f"{architecture.network_class.__module__}.{architecture.name}", **architecture.arguments}


def _scheduler(process: FlowProcess | DiscreteProcess | StudentProcess | None) -> dict[str, Any] | None:
    """The process as a MONAI scheduler. A DDPM table other than MAISI's gives None, since its name is not stored."""
    if isinstance(process, FlowProcess):
        return {
            "_target_": "monai.networks.schedulers.RFlowScheduler",
            "num_train_timesteps": process.num_timesteps,
            "use_discrete_timesteps": process.whole_timesteps,
            "use_timestep_transform": process.base_voxels is not None,
            "base_img_size_numel": process.base_voxels or 32**3,
            "transform_scale": process.shift,
        }
    if not isinstance(process, DiscreteProcess) or process.alphas_cumprod != published.ddpm_process().alphas_cumprod:
        return None
    return {
        "_target_": "monai.networks.schedulers.DDPMScheduler",
        **published.DDPM_SCHEDULE,
        "prediction_type": process.prediction,
        "clip_sample": False,
    }


def network_config(manifest: Manifest) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for part, stored in manifest.networks.items():
        if part not in _KEYS:
            raise UserError(f"MAISI's layout has no place for the network '{part}'. Use exchange.yaml.")
        config[_KEYS[part]] = component(stored.architecture)
        if stored.architecture.name in _THEIR_CLASSES:
            config[_KEYS[part]]["_target_"] = _THEIR_CLASSES[stored.architecture.name]
    if autoencoder := config.get("autoencoder_def"):
        sizes = {"spatial_dims": "spatial_dims", "image_channels": "in_channels", "latent_channels": "latent_channels"}
        config |= {key: autoencoder.get(argument) for key, argument in sizes.items()}
    config["include_body_region"] = manifest.conditioner("RegionConditioner") is not None
    config["noise_scheduler"] = _scheduler(manifest.process)
    if masks := manifest.mask_model:
        channels = config[_KEYS["mask_unet"]]["out_channels"]
        factor = manifest.networks["mask_autoencoder"].architecture.stride
        config["mask_generation_latent_shape"] = [channels, *(size // factor for size in masks.shape)]
        config["mask_generation_noise_scheduler"] = _scheduler(masks.process)
    return {key: value for key, value in config.items() if value is not None}
