"""One training pass through a KL or VQ autoencoder."""

from collections.abc import Callable
from typing import Any

import torch
from monai.networks.nets import VQVAE
from torch import Tensor, nn

from monai_gen.networks.autoencoders import ENCODER_PARTS, quantized

# A code that is used less than this share of the average is started again.
_DEAD_SHARE = 0.02


class Reconstruction(nn.Module):
    """Gives ``pred``, ``mean``, ``deviation`` and, for VQ, ``commitment``. The trainer supplies the randomness."""

    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def compile_parts(self, compiled: Callable[[Callable], Callable]) -> None:
        """Noise is drawn on the host between the two halves, so each is a graph of its own."""
        vars(self).update(_encode=compiled(self._encode), _decode=compiled(self._decode))

    def encoder_parameters(self) -> list[Tensor]:
        named = self.autoencoder.named_parameters()
        return [value for name, value in named if value.requires_grad and name.partition(".")[0] in ENCODER_PARTS]

    def _encode(self, image: Tensor) -> Any:
        return self.autoencoder.encode(image)

    def _decode(self, latent: Tensor) -> Tensor:
        return self.autoencoder.decode(latent).float()

    def forward(
        self, image: Tensor, draw_noise: Callable[[str, Tensor], Tensor], dropout: float, frozen: bool
    ) -> dict[str, Tensor]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            if isinstance(self.autoencoder, VQVAE):
                latent, commitment = self._quantize(self._encode(image), learn=not frozen)
                output = {"mean": latent, "deviation": torch.zeros_like(latent), "commitment": commitment}
            else:
                mean, deviation = (value.float() for value in self._encode(image))
                latent, output = (
                    mean + deviation * draw_noise("posterior", mean),
                    {"mean": mean, "deviation": deviation},
                )
        if dropout:
            latent = latent * (torch.special.ndtr(draw_noise("latent dropout", latent)) >= dropout)
        prediction = self._decode(latent)
        if frozen:
            # Data parallelism waits for a gradient of every parameter.
            prediction = prediction + 0 * sum(parameter.sum() for parameter in self.encoder_parameters())
        return output | {"pred": prediction}

    def _quantize(self, features: Tensor, *, learn: bool) -> tuple[Tensor, Tensor]:
        """MONAI's quantiser updates its codebook in this call, so it needs a guard of its own against NaN."""
        codebook = self.autoencoder.quantizer.quantizer.train(learn)
        state = [codebook.embedding.weight, codebook.ema_w, codebook.ema_cluster_size]
        before = [tensor.clone() for tensor in state]
        result = quantized(self.autoencoder, features)
        if learn:
            with torch.no_grad():
                is_sound = codebook.ema_w.isfinite().all()
                _revive_dead_codes(*state)
                for tensor, saved in zip(state, before, strict=True):
                    tensor.copy_(tensor.where(is_sound, saved))
        return result


def _revive_dead_codes(vectors: Tensor, sums: Tensor, counts: Tensor) -> None:
    """Split the busiest codes in two. It reads only the codebook, so every rank does the same.

    Each code works out its own part, so that the host need not wait to learn how many are dead.
    """
    total, order = len(counts), counts.argsort(stable=True)
    dead = (counts < _DEAD_SHARE * counts.mean()).sum()
    number, place = dead.minimum(total - dead), order.argsort()
    is_idle, is_busy = place < number, place >= total - number
    parent = order[(place + total - number).clamp(max=total - 1)]
    halves = 1.0 + is_busy
    counts /= halves
    sums /= halves[:, None]
    codes, channels = (torch.arange(count, device=counts.device) for count in vectors.shape)
    direction = torch.sin(codes[:, None] * (channels + 1.0) + 1)
    moved = vectors[parent] + 0.01 * vectors[parent].norm(dim=1, keepdim=True) * direction
    vectors.copy_(moved.where(is_idle[:, None], vectors))
    counts.copy_(counts[parent].where(is_idle, counts))
    sums.copy_((moved * counts[:, None]).where(is_idle[:, None], sums))
