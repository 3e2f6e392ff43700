"""All of a model's networks as one module."""

from typing import Any

import torch
from torch import Tensor, nn

from monai_gen.networks.architecture import compression
from monai_gen.networks.autoencoders import reconstructed
from monai_gen.networks.latent_spaces import beside, image_channels, image_dims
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
        autoencoder: Any = self["autoencoder"]
        size = [4 * compression(autoencoder)] * (image_dims(autoencoder) or 3)
        image = beside(torch.zeros(1, image_channels(autoencoder.architecture), *size), autoencoder)
        return nn.Sequential(torch.jit.trace(Networks(autoencoder=autoencoder).eval(), image))
