"""The DiT of diffusers as a backbone, for latents of any size in 2D and 3D."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from monai.utils import optional_import
from torch import Tensor, nn

from monai_gen.errors import UserError
from monai_gen.networks.architecture import register_network

_HEAD_WIDTH = 32


def dit_class() -> Any:
    diffusers, installed = optional_import("diffusers")
    if not installed:
        raise UserError("The backbone dit needs the 'diffusers' extra: pip install diffusers")
    return diffusers.DiTTransformer2DModel


def _zeroed(layer: nn.Module) -> Any:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _waves(count: int, width: int, extent: int, device: torch.device) -> Tensor:
    """DiT's (count, width) code for places along an axis, which always run from 0 to ``extent``."""
    rates = 10_000 ** -(torch.arange(width // 2, device=device) / (width // 2))
    angles = torch.outer(torch.arange(count, device=device) * (extent / count), rates)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class _AcrossSlices(nn.Module):
    """Attention among the tokens that lie at one place in every slice. It starts by adding nothing."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.into, self.back = heads, nn.Linear(width, 3 * width), _zeroed(nn.Linear(width, width))

    def forward(self, tokens: Tensor, places: Tensor) -> Tensor:
        columns = rearrange(F.layer_norm(tokens, tokens.shape[2:]), "(b z) n c -> (b n) z c", z=len(places))
        query, key, value = rearrange(self.into(columns + places), "b z (k h c) -> k b h z c", k=3, h=self.heads)
        mixed = F.scaled_dot_product_attention(query, key, value)
        return tokens + self.back(rearrange(mixed, "(b n) h z c -> (b z) n (h c)", n=tokens.shape[1]))


@register_network
class DiffusionTransformer(nn.Module):
    """The layers of a ``DiTTransformer2DModel``, whose own ``forward`` takes only squares and a class.

    In 3D its blocks run on each slice, and attention across the slices follows each block. The
    modality, the spacing and the sum of the context's tokens are added to each block's embedding of time.

    Args:
        channels, num_res_blocks: a U-Net's sizes. The transformer is twice as wide as the deepest level, and has as
            many blocks as the U-Net's two paths.
        slice_axis: the spatial axis that a volume's slices are stacked along.
        config: arguments of ``DiTTransformer2DModel``, such as ``num_layers``, which win over those sizes.
    """

    accepts = frozenset({"concat", "context", "class_labels", "spacing_tensor"})
    augmentation_layer = "condition"

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        channels: Sequence[int] = (32, 64, 64),
        num_res_blocks: int = 1,
        num_class_embeds: int | None = None,
        include_spacing_input: bool = False,
        cross_attention_dim: int | None = None,
        slice_axis: int = 2,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        head_width = math.gcd(_HEAD_WIDTH, 2 * channels[-1])
        sizes = {"num_attention_heads": 2 * channels[-1] // head_width, "attention_head_dim": head_width}
        sizes |= {"num_layers": 2 * len(channels) * num_res_blocks, **(config or {})}
        dit = dit_class()(**sizes | {"in_channels": in_channels, "num_embeds_ada_norm": 1})
        width, self.size_multiple, self.extent = dit.inner_dim, dit.patch_size, dit.pos_embed.base_size
        self.num_class_embeds, self.include_spacing_input = num_class_embeds, include_spacing_input
        self.with_conditioning, self.slice_axis = bool(cross_attention_dim), slice_axis
        self.patches, self.transformer_blocks = dit.pos_embed.proj, dit.transformer_blocks
        for block in self.transformer_blocks:
            block.norm1.emb.class_embedder = nn.Identity()  # So a block takes the condition's vector for its class.
            _zeroed(block.norm1.linear)
        count, heads = len(self.transformer_blocks) * (spatial_dims == 3), dit.config.num_attention_heads
        self.across_slices = nn.ModuleList(_AcrossSlices(width, heads) for _ in range(count))
        features = 1 + (num_class_embeds or 0) + 3 * include_spacing_input + (cross_attention_dim or 0)
        self.condition = _zeroed(nn.Linear(features, width, bias=False))
        self.norm_out, self.proj_out_1 = dit.norm_out, _zeroed(dit.proj_out_1)
        self.out = _zeroed(nn.Conv2d(width, out_channels * dit.patch_size**2, 1))

    def forward(self, x: Tensor, timesteps: Tensor, **inputs: Tensor) -> Tensor:
        volumes = x.movedim(2 + self.slice_axis, -1) if x.ndim == 5 else x[..., None]
        slices = volumes.shape[4]
        condition = repeat(self.condition(self._features(x, inputs)), "b c -> (b z) c", z=slices)
        timesteps = repeat(timesteps.expand(len(x)), "b -> (b z)", z=slices)
        grid = self.patches(rearrange(volumes, "b c x y z -> (b z) c x y"))
        width, rows, columns = grid.shape[1:]
        by_row, by_column = (_waves(count, width // 2, self.extent, x.device) for count in (rows, columns))
        places = torch.cat([by_column.repeat(rows, 1), by_row.repeat_interleave(columns, dim=0)], dim=1)
        tokens, slice_places = grid.flatten(2).mT + places, _waves(slices, width, self.extent, x.device)
        for index, block in enumerate(self.transformer_blocks):
            tokens = block(tokens, timestep=timesteps, class_labels=condition)
            tokens = self.across_slices[index](tokens, slice_places) if self.across_slices else tokens
        first: Any = self.transformer_blocks[0]
        shift, scale = self.proj_out_1(F.silu(first.norm1.emb(timesteps, condition, tokens.dtype)))[:, None].chunk(2, 2)
        grid = rearrange(self.norm_out(tokens) * (1 + scale) + shift, "b (x y) c -> b c x y", x=rows).contiguous()
        output = rearrange(F.pixel_shuffle(self.out(grid), self.size_multiple), "(b z) c x y -> b c x y z", z=slices)
        return output.movedim(-1, 2 + self.slice_axis) if x.ndim == 5 else output[..., 0]

    def _features(self, x: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        features = [x.new_ones(len(x), 1)]
        if self.num_class_embeds:
            features.append(inputs["class_labels"][:, None] == torch.arange(self.num_class_embeds, device=x.device))
        if self.include_spacing_input:
            features.append(inputs["spacing_tensor"])
        if self.with_conditioning:
            features.append(inputs["context"].sum(1))
        return torch.cat([feature.to(x.dtype) for feature in features], dim=1)
