"""The frozen autoencoder with its latent statistics."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.networks.nets import VQVAE
from torch import Tensor

from monai_gen.data.volume import pad_to, round_up
from monai_gen.errors import UserError
from monai_gen.networks.architecture import compression
from monai_gen.networks.autoencoders import decoded, posterior


class Codec:
    """Images (B, C, X, Y, Z) to latents and back. Diffusion sees ``(latent - shift) * scale``.

    Args:
        autoencoder: a MONAI KL or VQ autoencoder. None is the identity, which gives diffusion on voxels.
        shift, scale: one number, or one for each latent channel.
        encoder, decoder: called as ``encoder(image, autoencoder)``; by default, and for VQ, the volume runs whole.
    """

    def __init__(
        self,
        autoencoder: Any = None,
        *,
        shift: float | Sequence[float] = 0.0,
        scale: float | Sequence[float] | Tensor = 1.0,
        encoder: Callable[..., Any] | None = None,
        decoder: Callable[..., Tensor] | None = None,
    ) -> None:
        self.autoencoder = None if autoencoder is None else autoencoder.eval().requires_grad_(False)
        self.shift, self.scale = (torch.as_tensor(x, dtype=torch.float32).reshape(-1, 1, 1, 1) for x in (shift, scale))
        if isinstance(autoencoder, VQVAE):
            encoder = decoder = None
        self.encoder = encoder or (lambda image, network: posterior(network, image.to(self._device)))
        self.decoder = decoder or (lambda latent, network: decoded(network, latent.to(self._device)))

    @property
    def _device(self) -> torch.device:
        return next(self.autoencoder.parameters()).device  # type: ignore[union-attr]

    @property
    def factor(self) -> int:
        """Image voxels for each latent voxel, along an axis."""
        return 1 if self.autoencoder is None else compression(self.autoencoder)

    @property
    def codebook(self) -> Tensor:
        """A VQ autoencoder's (codes, channels) vectors, normalised."""
        if not isinstance(self.autoencoder, VQVAE):
            raise UserError(
                "A token model needs a VQ autoencoder, and this model has a KL one. Train the autoencoder here too."
            )
        return self.normalize(self.autoencoder.quantizer.quantizer.embedding.weight[..., None, None, None]).flatten(1)

    def normalize(self, latent: Tensor) -> Tensor:
        return (latent.float() - self.shift.to(latent.device)) * self.scale.to(latent.device)

    def denormalize(self, latent: Tensor) -> Tensor:
        return latent.float() / self.scale.to(latent.device) + self.shift.to(latent.device)

    @torch.no_grad()
    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and deviation, not normalised. The image is padded to a multiple of ``factor``."""
        if self.autoencoder is None:
            return image, torch.zeros_like(image)
        return self.encoder(pad_to(image, round_up(image.shape[2:], self.factor)), self.autoencoder)

    def decode(self, latent: Tensor) -> Tensor:
        """The image of a normalised latent. Gradients reach the latent, unless the decoder streams."""
        latent = self.denormalize(latent)
        return latent if self.autoencoder is None else self.decoder(latent, self.autoencoder)
