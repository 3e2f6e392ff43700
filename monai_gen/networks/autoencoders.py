"""What differs between MONAI's KL and VQ autoencoders, and the light autoencoder that distillation trains."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from monai.networks.nets import VQVAE, AutoencoderKL
from monai.networks.nets.autoencoderkl import AEKLResBlock
from torch import Tensor, nn

from monai_gen.networks.architecture import Architecture, register_network
from monai_gen.networks.by_axis import FoldedAutoencoder
from monai_gen.networks.protocols import required

ENCODER_PARTS = ("encoder", "quant_conv_mu", "quant_conv_log_sigma", "quantizer")


def latent_channels(autoencoder: Any) -> int:
    return required(autoencoder, "latent_channels")


def encoder_state(autoencoder: nn.Module) -> dict[str, Tensor]:
    """The tensors that decide a scan's latent. In a class that is not MONAI's, any may."""
    state = autoencoder.state_dict()
    if not isinstance(autoencoder, AutoencoderKL | VQVAE):
        return state
    return {key: value for key, value in state.items() if key.partition(".")[0] in ENCODER_PARTS}


def quantized(autoencoder: VQVAE, latent: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest codebook vectors, and the commitment loss. MONAI keeps this out of autocast only on CUDA."""
    with torch.autocast(latent.device.type, enabled=False):
        return autoencoder.quantize(latent.float())


def posterior(autoencoder: Any, image: Tensor) -> tuple[Tensor, Tensor]:
    """The latent's mean and deviation. A VQ latent is its codebook vectors, with no deviation."""
    if isinstance(autoencoder, VQVAE):
        mean = quantized(autoencoder, autoencoder.encode(image))[0]
        return mean, torch.zeros_like(mean)
    return autoencoder.encode(image)


def decoded(autoencoder: Any, latent: Tensor) -> Tensor:
    return autoencoder.decode(quantized(autoencoder, latent)[0] if isinstance(autoencoder, VQVAE) else latent)


def reconstructed(autoencoder: Any, image: Tensor) -> Tensor:
    return autoencoder.decode(posterior(autoencoder, image)[0])


class LightDecoder(nn.Module):
    """A decoder with no layer at the image's resolution: its last transposed convolution writes the image itself.

    MONAI's decoder spends most of its time there, and on a CPU a narrower one is hardly faster.

    Args:
        channels: a width for each halving, from the latent's level up.
        enlarges: False for a latent that only folding has made smaller than the image.
    """

    def __init__(self, latent: int, image: int, channels: Sequence[int], norm_eps: float, *, enlarges: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([nn.Conv3d(latent, channels[0], 3, padding=1)])
        for width, following in zip(channels, [*channels[1:], image], strict=True):
            self.blocks.append(AEKLResBlock(3, width, 1, norm_eps, width))
            self.blocks.append(
                nn.ConvTranspose3d(width, following, 4, stride=2, padding=1)
                if enlarges
                else nn.Conv3d(width, following, 3, padding=1)
            )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


@register_network
class LightAutoencoder(AutoencoderKL):
    """The encoder of another KL autoencoder, given as its ``Architecture`` in plain values, and a ``LightDecoder``."""

    def __init__(self, encoder: Mapping[str, Any], decoder_channels: Sequence[int], norm_eps: float = 1.0) -> None:
        nn.Module.__init__(self)
        source = Architecture.model_validate(encoder)
        whole: Any = source.network_class(**source.arguments)
        for part in ("encoder", "quant_conv_mu", "quant_conv_log_sigma", "post_quant_conv", "latent_channels"):
            setattr(self, part, getattr(whole, part))
        self.use_checkpoint = False
        levels = len(source.channels) - 1
        channels = [*decoder_channels, *[decoder_channels[-1]] * levels][: max(levels, 1)]
        image = source.arguments["out_channels"] * math.prod(source.arguments.get("fold", ()))
        self.decoder: Any = LightDecoder(self.latent_channels, image, channels, norm_eps, enlarges=levels > 0)


@register_network
class LightFoldedAutoencoder(LightAutoencoder, FoldedAutoencoder):
    """A ``LightAutoencoder`` whose encoder is that of a ``FoldedAutoencoder``, with the same ``fold``."""

    def __init__(self, *, fold: Sequence[int], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.fold = tuple(fold)
