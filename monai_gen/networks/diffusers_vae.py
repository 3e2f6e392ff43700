"""diffusers' ``AutoencoderKL``, which was made for photographs, as an autoencoder of scans."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.utils import optional_import
from torch import Tensor, nn

from monai_gen.errors import UserError
from monai_gen.networks.architecture import register_network

# Of the pictures in one call. Stable Diffusion's decoder holds about 4 KB for each pixel.
_PIXELS_TOGETHER = 2**17


def vae_class() -> Any:
    found, installed = optional_import("diffusers", name="AutoencoderKL")
    if not installed:
        raise UserError("A pretrained autoencoder needs the 'diffusers' extra: pip install diffusers")
    return found


@register_network
class DiffusersAutoencoder(nn.Module):
    """Takes (B, C, X, Y) images in about 0-1. Each contrast is a grey picture in -1 to 1, with its own latent channels.

    It runs in float32 at any precision, since such networks overflow in fp16, and bf16 would band a CT's values.

    Args:
        config: the arguments of diffusers' class.
        in_channels: the number of contrasts.
    """

    spatial_dims = 2

    def __init__(self, config: Mapping[str, Any], in_channels: int) -> None:
        super().__init__()
        self.vae, self.in_channels = vae_class()(**config), in_channels
        self.factor = (2 ** (len(self.vae.encoder.down_blocks) - 1),) * 2
        self.latent_channels = in_channels * self.vae.config.latent_channels

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        def posterior(grey: Tensor) -> Tensor:
            found = self.vae.encode((2 * grey - 1).repeat(1, self.vae.config.in_channels, 1, 1)).latent_dist
            return torch.stack([found.mean, found.std], dim=1)

        mean, deviation = self._by_contrast(posterior, image, 1).unbind(2)
        return mean.flatten(1, 2), deviation.flatten(1, 2)

    def decode(self, latent: Tensor) -> Tensor:
        colours = self._by_contrast(lambda part: self.vae.decode(part).sample, latent, self.factor[0])
        return (colours.mean(2) + 1) / 2

    def _by_contrast(self, function: Callable[[Tensor], Tensor], batch: Tensor, factor: int) -> Tensor:
        """(B, contrasts, ...): the function of each contrast's channels, a few pictures at a time."""
        pictures = batch.float().unflatten(1, (self.in_channels, -1)).flatten(0, 1)
        together = max(_PIXELS_TOGETHER // (pictures[0, 0].numel() * factor**2), 1)
        with torch.autocast(batch.device.type, enabled=False):
            return torch.cat([function(part) for part in pictures.split(together)]).unflatten(0, (len(batch), -1))
