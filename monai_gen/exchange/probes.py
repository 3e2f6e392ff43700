"""Inputs of the right shapes for each kind of network, to trace it and to measure what a format changes."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets import VQVAE, AutoencoderKL, ControlNet, DecoderOnlyTransformer, DiffusionModelUNet
from torch import Tensor

from monai_gen.data.phantoms import make_phantom
from monai_gen.data.slices import along_axes
from monai_gen.data.volume import round_up
from monai_gen.networks import Conditioner
from monai_gen.networks.architecture import compression, spatial_dims_of
from monai_gen.networks.autoencoders import reconstructed
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.conditioners.volumes import CodeConditioner
from monai_gen.networks.lean.unet import LeanControlNet
from monai_gen.networks.tuning.mask_embedding import embedding_factors
from monai_gen.utils.seeding import numpy_generator, seeded
from monai_gen.weights import ModelFolder

PROBED = (
    AutoencoderKL, VQVAE, DecoderOnlyTransformer, CodeConditioner, ControlNet, DiffusionModelUNet,
    DiffusionModelUNetMaisi, LeanControlNet,
)  # fmt: skip
_KEYWORD_CONDITIONS = ("context", "modality", "spacing", "region")


def unet_inputs(
    unet: Any, shape: Sequence[int], conditioners: Sequence[Conditioner] | None = None, latent_channels: int = 0
) -> dict[str, Tensor]:
    """Random inputs for a latent of this spatial size, under the names of the backbone's arguments.

    A user's class need not say what it was built to read. Its ``conditioners`` and ``latent_channels`` then tell.
    """
    arguments, added = unet.architecture.arguments, conditioners or ()
    widths = [item.context_width for item in added if item.context_width]
    wanted = None if conditioners is None else [item.name for item in added] + ["context"] * bool(widths)
    by_condition = {
        "context": {"context": torch.randn(1, len(widths) or 1, arguments.get("cross_attention_dim") or sum(widths))},
        "modality": {"class_labels": torch.ones(1, dtype=torch.long)},
        "spacing": {"spacing_tensor": torch.ones(1, 3)},
        "region": {"top_region_index_tensor": torch.eye(4)[:1], "bottom_region_index_tensor": torch.eye(4)[2:3]},
    }
    read = {item.name for item in conditioners_for(unet, wanted=wanted)}
    given = {key: value for name, own in by_condition.items() if name in read for key, value in own.items()}
    channels = arguments.get("in_channels") or latent_channels + sum(item.channels for item in added)
    return {"x": torch.randn(1, channels, *shape), "timesteps": torch.tensor([500.0]), **given}


def latent_shape(model: ModelFolder, size: Sequence[int] | None = None) -> tuple[int, ...]:
    """That of an image of this size, or else of the model's usual one."""
    scans, dims = model.manifest.scans, model.manifest.spatial_dims
    lengths = zip((size or (scans.shape if scans else [64] * 3))[:dims], along_axes(model.factor(), dims), strict=False)
    stride = model.stored("unet").architecture.stride if model.has("unet") else 1
    return round_up([-(-length // factor) for length, factor in lengths], stride)


def has_known_inputs(model: ModelFolder) -> bool:
    """False if a conditioner of the user's gives the backbone keywords, whose shapes nothing declares."""
    conditioners = (item.build() for item in model.manifest.conditioners)
    return all(item.channels or item.context_width or item.name in _KEYWORD_CONDITIONS for item in conditioners)


def stored_inputs(model: ModelFolder, unet: Any, shape: Sequence[int]) -> dict[str, Tensor]:
    """``unet_inputs`` for the model's backbone."""
    return unet_inputs(unet, shape, [item.build() for item in model.manifest.conditioners], model.latent_channels())


def control_input(controlnet: Any, shape: Sequence[int]) -> Tensor:
    embedding = controlnet.controlnet_cond_embedding
    sizes = (size * factor for size, factor in zip(shape, embedding_factors(embedding), strict=True))
    return (torch.rand(1, embedding.conv_in.in_channels, *sizes) < 0.2).float()


@torch.no_grad()
def probe_output(network: Any) -> Tensor:
    """An autoencoder's reconstruction of a phantom, or any other network's output for fixed noise."""
    architecture, dims = network.eval().architecture, spatial_dims_of(network)
    with seeded("probe"):
        if isinstance(network, AutoencoderKL | VQVAE):
            phantom = make_phantom(numpy_generator("probe"), [max(32, 4 * compression(network))] * 3)[0].array
            channels = architecture.encoder.arguments["in_channels"]
            image = torch.from_numpy(phantom / 2000 + 0.5).float().expand(1, channels, -1, -1, -1)
            return reconstructed(network, image if dims == 3 else image[..., image.shape[-1] // 2])
        if isinstance(network, DecoderOnlyTransformer):
            context = torch.randn(1, 1, network.attn_layers_dim) if network.with_cross_attention else None
            return network(torch.randint(network.num_tokens, (1, min(network.max_seq_len, 256))), context)
        if isinstance(network, CodeConditioner):
            return network.encoder(torch.randn(1, network.encoder.in_channels, 16, 16, 16))
        shape = [2 * architecture.stride] * dims
        if isinstance(network, ControlNet | LeanControlNet):
            down, middle = network(**unet_inputs(network, shape), controlnet_cond=control_input(network, shape))
            return torch.cat([residual.flatten() for residual in (*down, middle)])
        return network(**unet_inputs(network, shape))


def output_error(output: Tensor, reference: Tensor) -> float:
    """RMS error over the reference's standard deviation."""
    return float((output - reference).square().mean().sqrt() / reference.std().clamp(min=1e-30))
