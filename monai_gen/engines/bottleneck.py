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

    def encoder_parameters(self) -> list[Tensor]:
        named = self.autoencoder.named_parameters()
        return [value for name, value in named if value.requires_grad and name.partition(".")[0] in ENCODER_PARTS]

    def forward(
        self, image: Tensor, draw_noise: Callable[[str, Tensor], Tensor], dropout: float, frozen: bool
    ) -> dict[str, Tensor]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            if isinstance(self.autoencoder, VQVAE):
                latent, commitment = self._quantize(self.autoencoder.encode(image), learn=not frozen)
                output = {"mean": latent, "deviation": torch.zeros_like(latent), "commitment": commitment}
            else:
                mean, deviation = (value.float() for value in self.autoencoder.encode(image))
                latent, output = (
                    mean + deviation * draw_noise("posterior", mean),
                    {"mean": mean, "deviation": deviation},
                )
        if dropout:
            latent = latent * (torch.special.ndtr(draw_noise("latent dropout", latent)) >= dropout)
        prediction = self.autoencoder.decode(latent).float()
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
        with torch.no_grad():
            if not codebook.ema_w.isfinite().all():
                for tensor, saved in zip(state, before, strict=True):
                    tensor.copy_(saved)
            elif learn:
                _revive_dead_codes(*state)
        return result


def _revive_dead_codes(vectors: Tensor, sums: Tensor, counts: Tensor) -> None:
    """Split the busiest codes in two. It reads only the codebook, so every rank does the same."""
    order, dead = counts.argsort(stable=True), int((counts < _DEAD_SHARE * counts.mean()).sum())
    number = min(dead, len(counts) - dead)
    if number:
        idle, busy = order[:number], order[-number:]
        counts[busy] /= 2
        sums[busy] /= 2
        direction = torch.sin(idle[:, None] * torch.arange(1.0, vectors.shape[1] + 1, device=idle.device) + 1)
        vectors[idle] = vectors[busy] + 0.01 * vectors[busy].norm(dim=1, keepdim=True) * direction
        counts[idle], sums[idle] = counts[busy], vectors[idle] * counts[busy, None]
