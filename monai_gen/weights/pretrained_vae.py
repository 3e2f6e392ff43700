"""A diffusers ``AutoencoderKL`` as a model's autoencoder."""

from pathlib import Path
from typing import Any

from monai_gen.networks import Architecture
from monai_gen.networks.diffusers_vae import DiffusersAutoencoder, vae_class
from monai_gen.networks.latent_spaces import SlicewiseAutoencoder
from monai_gen.weights.diffusers_source import DiffusersSource
from monai_gen.weights.manifest import LEARNED, VOXELS

_SOURCE = DiffusersSource(
    setting="latent_space",
    part="autoencoder",
    subfolder="vae",
    class_names=["AutoencoderKL"],
    keywords=[LEARNED, VOXELS],
    fix=f"Give {LEARNED}, {VOXELS}, a name such as stabilityai/sd-vae-ft-mse, or a folder that the save_pretrained of "
    "a diffusers AutoencoderKL or pipeline wrote.",
)


def pretrained_autoencoder(source: str | Path, *, in_channels: int = 1, slice_axis: int | None = None) -> Any:
    """A diffusers ``AutoencoderKL`` as a frozen ``Autoencoder`` of scans. A model that stores it keeps its licence.

    Only its ``config.json`` and safetensors weights are loaded, and no code that comes with them is run.

    Args:
        source: its name on Hugging Face or its folder, or those of a pipeline that has it as ``vae``.
        in_channels: the number of contrasts. Each is encoded alone, and has its own latent channels.
        slice_axis: for a 3D model, the RAS axis that the slices are stacked along. None is for a 2D model.

    Example::

        from diffusers import AutoencoderKL

        AutoencoderKL(block_out_channels=[32]).save_pretrained("vae")  # Or use "stabilityai/sd-vae-ft-mse".
        codec = Codec(pretrained_autoencoder("vae", slice_axis=2))
    """
    found = _SOURCE.read(vae_class(), source)
    arguments = {"config": found.config, "in_channels": in_channels}
    described = Architecture(name=DiffusersAutoencoder.__name__, arguments=arguments)
    network = Architecture.model_validate_json(described.model_dump_json()).skeleton()
    network.vae = found.network
    network = network if slice_axis is None else SlicewiseAutoencoder.of(network, slice_axis)
    network.manifest_sections = {"pretrained_autoencoder": found.name, **found.terms}
    return network.eval().requires_grad_(False)
