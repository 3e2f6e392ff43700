"""MONAI's decoder-only transformer over a VQ autoencoder's tokens."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_gen.data.volume import crop_to, pad_to
from monai_gen.errors import UserError
from monai_gen.networks.conditioned import Conditioned, gathered
from monai_gen.networks.conditioners.base import Conditioner, Inputs
from monai_gen.networks.tuning.fast import tuned

# The start token and the padding token come after the codes.
SPECIAL_TOKENS = 2


class TokenModel(Conditioned):
    """Predicts each token from those before it, in raster order over a fixed ``grid``.

    A smaller latent fills the grid's near corner and the rest is padding, so a place always has the same position.

    Args:
        transformer: a ``DecoderOnlyTransformer`` with two tokens more than there are codes.
        codebook: (codes, channels), normalised as latents are.
        conditioners: any that work through cross-attention.
    """

    stride = 1
    codebook: Tensor

    def __init__(
        self, transformer: Any, codebook: Tensor, grid: Sequence[int], *, conditioners: Sequence[Conditioner] = ()
    ) -> None:
        super().__init__()
        if (transformer.num_tokens, transformer.max_seq_len) != (len(codebook) + SPECIAL_TOKENS, math.prod(grid)):
            raise UserError(
                f"The transformer has {transformer.num_tokens} tokens and {transformer.max_seq_len} positions, but "
                f"{len(codebook)} codes on a grid of {list(grid)} need {len(codebook) + SPECIAL_TOKENS} and "
                f"{math.prod(grid)}."
            )
        if spatial := [conditioner.name for conditioner in conditioners if conditioner.channels]:
            raise UserError(f"A token model takes context only, and '{spatial[0]}' is a volume. Use a diffusion model.")
        self.transformer, self.grid, self.latent_channels = tuned(transformer), tuple(grid), codebook.shape[1]
        self.start, self.padding = len(codebook), len(codebook) + 1
        self.register_buffer("codebook", codebook.detach().float(), persistent=False)
        self.set_conditioners(conditioners)
        if not transformer.with_cross_attention:
            # MONAI builds these layers even so, and data parallelism would wait for their gradients.
            for block in transformer.blocks:
                block.norm_cross_attn.requires_grad_(False)

    def in_sequence(self, volume: Tensor) -> Tensor:
        """(B, x, y, z) values as (B, positions), with zeros in the padding."""
        if any(size > most for size, most in zip(volume.shape[1:], self.grid, strict=True)):
            raise UserError(
                f"A volume of {list(volume.shape[1:])} tokens does not fit the {list(self.grid)} that the transformer "
                "was trained on. Crop the scan, or lower output_size."
            )
        return pad_to(volume, self.grid, repeat_edge=False).flatten(1)

    def on_grid(self, sequence: Tensor, shape: Sequence[int]) -> Tensor:
        return crop_to(sequence.unflatten(1, self.grid), shape)

    def tokens(self, latent: Tensor, valid: Tensor | None = None) -> Tensor:
        """(B, positions): the code of each voxel of a normalised latent, and the padding token elsewhere."""
        with torch.autocast(latent.device.type, enabled=False):
            codes = torch.cdist(latent.float().movedim(1, -1).flatten(0, 3), self.codebook).argmin(1)
        inside = self.in_sequence(torch.ones_like(latent[:, 0]) if valid is None else valid[:, 0]) > 0
        return self.in_sequence(codes.view_as(latent[:, 0])).masked_fill(~inside, self.padding)

    def context(self, inputs: Inputs) -> Tensor | None:
        """MONAI's cross-attention takes context of the transformer's own width, so a wider one is folded onto it."""
        if (context := gathered(inputs)[1].get("context")) is None:
            return None
        width = self.transformer.attn_layers_dim
        folds = F.pad(context, (0, -context.shape[2] % width)).unflatten(2, (-1, width))
        return folds.sum(2) / folds.shape[2] ** 0.5

    def forward(self, tokens: Tensor, inputs: Inputs | None = None) -> Tensor:
        """(B, positions, codes): the logits at each position, given the tokens before it."""
        before = F.pad(tokens[:, :-1], (1, 0), value=self.start)
        return self.transformer(before, self.context(inputs or {}))[..., : self.start].float()

    def surprise(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """(B, positions): each token's negative log-likelihood in nats, and 0 for padding."""
        return F.cross_entropy(
            logits.flatten(0, 1), tokens.flatten(), ignore_index=self.padding, reduction="none"
        ).view_as(tokens)

    def mean_surprise(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """(B,), over the tokens that are not padding."""
        return self.surprise(logits, tokens).sum(1) / (tokens != self.padding).sum(1).clamp(min=1)


@torch.no_grad()
def start_with_grid_positions(transformer: nn.Module, grid: Sequence[int]) -> None:
    """Set the position table to waves along each axis. From random values, finding neighbours takes far longer."""
    table = transformer.get_parameter("position_embeddings.embedding.weight")
    places = torch.cartesian_prod(*(torch.arange(size).float() for size in grid))
    waves = table.shape[1] // 6
    rates = torch.stack([torch.logspace(math.log10(1 / size), math.log10(2), waves) for size in grid])
    angles = (places[:, :, None] * rates).flatten(1)
    table.zero_()[:, : 6 * waves] = 2**0.5 * torch.cat([angles.sin(), angles.cos()], dim=1)
