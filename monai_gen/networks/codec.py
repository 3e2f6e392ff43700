"""The frozen autoencoder with its latent statistics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from monai.networks.nets import VQVAE
from monai.utils import ensure_tuple
from torch import Tensor, nn

from monai_gen.data.slices import Factor
from monai_gen.data.volume import pad_to, round_up
from monai_gen.errors import UserError
from monai_gen.networks.autoencoders import decoded, posterior
from monai_gen.networks.latent_spaces import Voxels, beside, image_dims, slice_by_slice
from monai_gen.networks.protocols import factor_of
from monai_gen.utils.devices import send

# Just over 160**3, the largest patch of the small presets. MAISI's encoder needs about 3 GB for it in bf16.
_WHOLE_VOXELS = 2**22

Statistic = float | Sequence[float] | Tensor


@contextmanager
def _frozen(network: Any) -> Iterator[None]:
    with ExitStack() as restore:
        if isinstance(network, nn.Module):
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
        return posterior(autoencoder, beside(image, autoencoder))


class Codec:
    """Images (B, C, X, Y, Z) to latents and back. Diffusion sees ``(latent - shift) * scale``.

    A 2D autoencoder takes (B, C, X, Y), or else stacks, a few slices at a time.

    Args:
        autoencoder: one of MONAI's, or an ``Autoencoder``. It is frozen only while it runs here. By default it is
            ``Voxels``, the identity.
        shift, scale: one number, or one for each latent channel. ``has_statistics`` says whether either was given.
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
        shift: Statistic | None = None,
        scale: Statistic | None = None,
        encoder: Callable[..., Any] | None = None,
        decoder: Callable[..., Tensor] | None = None,
    ) -> None:
        self.autoencoder = Voxels() if autoencoder is None else autoencoder
        self.set_statistics(shift, scale)
        self.spatial_dims = image_dims(self.autoencoder)
        if isinstance(autoencoder, VQVAE):
            encoder = decoder = None
        self.encoder = encoder or (lambda image, network: posterior(network, beside(image, network)))
        self.decoder = decoder or (lambda latent, network: decoded(network, beside(latent, network)))

    def set_statistics(self, shift: Statistic | None, scale: Statistic | None) -> None:
        """None stands for a shift of 0, or a scale of 1."""
        self.has_statistics = shift is not None or scale is not None
        values = 0.0 if shift is None else shift, 1.0 if scale is None else scale
        self.shift, self.scale = (torch.as_tensor(x, dtype=torch.float32).reshape(-1, 1, 1, 1) for x in values)

    @property
    def is_identity(self) -> bool:
        """Whether a latent is its image."""
        return isinstance(self.autoencoder, Voxels)

    @property
    def factor(self) -> Factor:
        """Image voxels for each latent voxel along an axis, or along each if they differ."""
        return factor_of(self.autoencoder)

    @property
    def codebook(self) -> Tensor:
        """A VQ autoencoder's (codes, channels) vectors, normalised."""
        if not isinstance(self.autoencoder, VQVAE):
            raise UserError(
                "A token model needs a VQ autoencoder, and this model has another. Train the autoencoder here too."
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
        if self.spatial_dims == 2 and image.ndim == 5:
            mean, deviation = slice_by_slice(lambda x: torch.cat(self.encode(x), 1).float(), image, 2).chunk(2, dim=1)
            return mean, deviation
        with _frozen(self.autoencoder):
            return self.encoder(pad_to(image, round_up(image.shape[2:], self.factor)), self.autoencoder)

    def decode(self, latent: Tensor) -> Tensor:
        """The image of a normalised latent. Gradients reach the latent, unless the decoder streams."""
        if self.spatial_dims == 2 and latent.ndim == 5:
            return slice_by_slice(self.decode, latent, 2, max(ensure_tuple(self.factor)))
        with _frozen(self.autoencoder):
            return self.decoder(self.denormalize(latent), self.autoencoder)
