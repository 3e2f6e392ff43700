"""Inputs of the right shapes for each kind of network, to trace it and to measure what a format changes."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets import VQVAE, AutoencoderKL, ControlNet, DecoderOnlyTransformer, DiffusionModelUNet
from torch import Tensor

from monai_gen.data.phantoms import make_phantom
from monai_gen.networks.architecture import compression, spatial_dims_of
from monai_gen.networks.autoencoders import reconstructed
from monai_gen.networks.conditioners.volumes import CodeConditioner
from monai_gen.networks.tuning.mask_embedding import embedding_factors
from monai_gen.utils.seeding import numpy_generator, seeded

PROBED = (
    AutoencoderKL, VQVAE, DecoderOnlyTransformer, CodeConditioner, ControlNet, DiffusionModelUNet,
    DiffusionModelUNetMaisi,
)  # fmt: skip


def unet_inputs(unet: Any, shape: Sequence[int]) -> dict[str, Tensor]:
    """Random inputs for a latent of this spatial size, under the names of the U-Net's arguments."""
    optional = {
        "context": (
            unet.with_conditioning,
            torch.randn(1, 1, unet.architecture.arguments.get("cross_attention_dim") or 1),
        ),
        "class_labels": (unet.num_class_embeds, torch.ones(1, dtype=torch.long)),
        "spacing_tensor": (getattr(unet, "include_spacing_input", False), torch.ones(1, 3)),
        "top_region_index_tensor": (getattr(unet, "include_top_region_index_input", False), torch.eye(4)[:1]),
        "bottom_region_index_tensor": (getattr(unet, "include_bottom_region_index_input", False), torch.eye(4)[2:3]),
    }
    given = {name: value for name, (present, value) in optional.items() if present}
    return {"x": torch.randn(1, unet.in_channels, *shape), "timesteps": torch.tensor([500.0]), **given}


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
        if isinstance(network, ControlNet):
            down, middle = network(**unet_inputs(network, shape), controlnet_cond=control_input(network, shape))
            return torch.cat([residual.flatten() for residual in (*down, middle)])
        return network(**unet_inputs(network, shape))


def output_error(output: Tensor, reference: Tensor) -> float:
    """RMS error over the reference's standard deviation."""
    return float((output - reference).square().mean().sqrt() / reference.std().clamp(min=1e-30))
