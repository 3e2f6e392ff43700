"""An autoencoder of images in another range than the 0-1 that a model works in."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from monai_gen.networks.architecture import Architecture, register_network
from monai_gen.networks.autoencoders import decoded, latent_channels, posterior
from monai_gen.networks.protocols import required


@register_network
class RescaledAutoencoder(nn.Module):
    """Takes and gives images in 0-1, around an autoencoder for which they run from ``low`` to ``high``.

    Args:
        autoencoder: that one's ``Architecture``, in plain values.
    """

    def __init__(self, autoencoder: Mapping[str, Any], low: float, high: float) -> None:
        super().__init__()
        self.autoencoder, self.low, self.high = Architecture.model_validate(autoencoder).build(), low, high
        self.factor, self.latent_channels = required(self.autoencoder, "factor"), latent_channels(self.autoencoder)

    @classmethod
    def of(cls, autoencoder: Any, low: float, high: float) -> "RescaledAutoencoder":
        """Around this very network, which has an ``architecture``."""
        arguments = {"autoencoder": autoencoder.architecture.model_dump(), "low": low, "high": high}
        network = Architecture(name=cls.__name__, arguments=arguments).build()
        network.autoencoder = autoencoder
        if hasattr(autoencoder, "manifest_sections"):  # A pretrained one's name and licence.
            network.manifest_sections = autoencoder.manifest_sections
        return network

    def to_own_range(self, image: Tensor) -> Tensor:
        return self.low + image * (self.high - self.low)

    def to_unit_range(self, image: Tensor) -> Tensor:
        return (image.float() - self.low) / (self.high - self.low)

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        return posterior(self.autoencoder, self.to_own_range(image))

    def decode(self, latent: Tensor) -> Tensor:
        return self.to_unit_range(decoded(self.autoencoder, latent))
