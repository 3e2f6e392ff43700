"""The frozen autoencoder with its latent statistics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from monai.networks.nets import VQVAE
from torch import Tensor, nn

from monai_gen.data.slices import Factor, along_axes, as_slices, as_stacks, slices_together
from monai_gen.data.volume import pad_to, round_up
from monai_gen.errors import UserError
from monai_gen.networks.architecture import spatial_dims_of
from monai_gen.networks.autoencoders import decoded, posterior
from monai_gen.networks.protocols import factor_of
from monai_gen.utils.devices import send

# Just over 160**3, the largest patch of the small presets. MAISI's encoder needs about 3 GB for it in bf16.
_WHOLE_VOXELS = 2**22


@contextmanager
def _frozen(network: nn.Module) -> Iterator[None]:
    with ExitStack() as restore:
        for parameter in (item for item in network.parameters() if item.requires_grad):
            restore.callback(parameter.requires_grad_(False).requires_grad_, True)
        if network.training:
            restore.callback(network.eval().train)
        yield


class WholeIfSmall:
    """An encoder that runs small images whole, and hands the others to one that bounds its memory."""

    def __init__(self, large: Callable[..., Any]) -> None:
        self.large = large

    def __call__(self, image: Tensor, autoencoder: Any) -> tuple[Tensor, Tensor]:
        # By one image's size, so that its latent does not depend on its batch.
        if image[0, 0].numel() > _WHOLE_VOXELS:
            return self.large(image, autoencoder)
        return posterior(autoencoder, image.to(next(autoencoder.parameters()).device))


class Codec:
    """Images (B, C, X, Y, Z) to latents and back. Diffusion sees ``(latent - shift) * scale``.

    A 2D autoencoder takes (B, C, X, Y), or else stacks, a few slices at a time.

    Args:
        autoencoder: one of MONAI's, or an ``Autoencoder``. It is frozen only while it runs here. None is the
            identity, which gives diffusion on voxels.
        shift, scale: one number, or one for each latent channel.
        encoder, decoder: called as ``encoder(image, autoencoder)``; by default, and for VQ, the volume runs whole.

    Example::

        codec = Codec(autoencoder, scale=0.5, decoder=StreamingDecoder())
        mean, deviation = codec.encode(image)
        reconstruction = codec.decode(codec.normalize(mean))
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
        self.autoencoder = autoencoder
        self.shift, self.scale = (torch.as_tensor(x, dtype=torch.float32).reshape(-1, 1, 1, 1) for x in (shift, scale))
        self.spatial_dims = None if autoencoder is None else spatial_dims_of(autoencoder)
        if isinstance(autoencoder, VQVAE):
            encoder = decoder = None
        self.encoder = encoder or (lambda image, network: posterior(network, image.to(self._device)))
        self.decoder = decoder or (lambda latent, network: decoded(network, latent.to(self._device)))

    @property
    def _device(self) -> torch.device:
        return next(self.autoencoder.parameters()).device

    @property
    def factor(self) -> Factor:
        """Image voxels for each latent voxel along an axis, or along each if they differ."""
        return 1 if self.autoencoder is None else factor_of(self.autoencoder)

    @property
    def codebook(self) -> Tensor:
        """A VQ autoencoder's (codes, channels) vectors, normalised."""
        if not isinstance(self.autoencoder, VQVAE):
            raise UserError(
                "A token model needs a VQ autoencoder, and this model has a KL one. Train the autoencoder here too."
            )
        vectors = self.autoencoder.quantizer.quantizer.embedding.weight.detach()
        return self.normalize(vectors[..., None, None, None]).flatten(1)

    def _statistics(self, latent: Tensor) -> list[Tensor]:
        flat = latent.ndim == 4 and self.spatial_dims != 3
        return [send(x[..., 0] if flat else x, latent.device) for x in (self.shift, self.scale)]

    def normalize(self, latent: Tensor) -> Tensor:
        shift, scale = self._statistics(latent)
        return (latent.float() - shift) * scale

    def denormalize(self, latent: Tensor) -> Tensor:
        shift, scale = self._statistics(latent)
        return latent.float() / scale + shift

    @torch.no_grad()
    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and deviation, not normalised. The image is padded to a multiple of ``factor``."""
        if self.autoencoder is None:
            return image, torch.zeros_like(image)
        if self.spatial_dims == 2 and image.ndim == 5:
            parts = map(self.encode, as_slices(image).split(slices_together(image.shape[2:])))
            mean, deviation = (as_stacks(torch.cat(own).float(), len(image)) for own in zip(*parts, strict=True))
            return mean, deviation
        with _frozen(self.autoencoder):
            return self.encoder(pad_to(image, round_up(image.shape[2:], self.factor)), self.autoencoder)

    def decode(self, latent: Tensor) -> Tensor:
        """The image of a normalised latent. Gradients reach the latent, unless the decoder streams."""
        if self.spatial_dims == 2 and latent.ndim == 5:
            parts = as_slices(latent).split(
                slices_together(np.multiply(latent.shape[2:], along_axes(self.factor, 2)).tolist())
            )
            return as_stacks(torch.cat([self.decode(part) for part in parts]), len(latent))
        latent = self.denormalize(latent)
        if self.autoencoder is None:
            return latent
        with _frozen(self.autoencoder):
            return self.decoder(latent, self.autoencoder)
