"""All of a model's networks as one module."""

import math

import torch
from torch import Tensor, nn

from monai_gen.networks.architecture import compression
from monai_gen.networks.autoencoders import reconstructed
from monai_gen.weights import ModelFolder


class Networks(nn.ModuleDict):
    """Stock networks by part, such as ``unet``. It is a bundle's ``network_def``, whose state is ``models/model.pt``.

    MONAI's checks call a network with one image, so calling it reconstructs (B, C, X, Y, Z) scans in about 0-1.
    """

    def __init__(self, **parts: nn.Module) -> None:
        super().__init__(parts)

    @classmethod
    def of(cls, model: ModelFolder) -> "Networks":
        return cls(**{part: model.network(part) for part in model.manifest.networks})

    def forward(self, image: Tensor) -> Tensor:
        return reconstructed(self["autoencoder"], image)

    def __prepare_scriptable__(self) -> nn.Module:
        """MONAI's diffusion networks cannot be scripted, so TorchScript gets a trace of the call alone."""
        autoencoder = self["autoencoder"]
        first = next(layer for layer in autoencoder.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
        channels = first.in_channels // math.prod(getattr(autoencoder, "fold", ()))
        image = first.weight.new_zeros(1, channels, *[4 * compression(autoencoder)] * len(first.stride))
        return nn.Sequential(torch.jit.trace(Networks(autoencoder=autoencoder).eval(), image))
