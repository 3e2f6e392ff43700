"""The U-Net of MAISI's version 2 mask model, whose context also scales and shifts every residual block."""

from typing import Any

import torch
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock
from torch import Tensor, nn

from monai_gen.networks.architecture import register_network


class _ModulatedBlock(DiffusionUNetResnetBlock):
    """The embedding gives a gain and an offset after the second GroupNorm, where MONAI adds an offset before it."""

    def forward(self, x: Tensor, emb: Tensor) -> Tensor:
        gain, offset = self.time_emb_proj(self.nonlinearity(emb))[..., None, None, None].chunk(2, dim=1)
        normalized = self.norm2(self.conv1(self.nonlinearity(self.norm1(x))))
        return self.skip_connection(x) + self.conv2(self.nonlinearity(normalized * (1 + gain) + offset))


class _SpacingAndContext(nn.Sequential):
    """MONAI ends its embedding with this layer's output, so the context's embedding can follow the spacing's."""

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        spacing, embedded_context = inputs
        return torch.cat([super().forward(spacing), embedded_context], dim=1)


@register_network
class AdaptiveUNet(DiffusionModelUNetMaisi):
    """A 3D ``DiffusionModelUNetMaisi`` with cross-attention and a spacing input. Its tensors have NVIDIA's names."""

    def __init__(self, *, cross_attention_dim: int, **arguments: Any) -> None:
        super().__init__(cross_attention_dim=cross_attention_dim, **arguments)
        if arguments["spatial_dims"] != 3 or arguments.get("resblock_updown") or not self.include_spacing_input:
            raise ValueError("it needs spatial_dims 3 and include_spacing_input, without resblock_updown")
        width = 4 * self.block_out_channels[0]
        self.spacing_layer: nn.Module = _SpacingAndContext(*self.spacing_layer.children())
        self.adagn_context_embed = nn.Sequential(
            nn.Linear(cross_attention_dim, width), nn.SiLU(), nn.Linear(width, width)
        )
        for block in [module for module in self.modules() if isinstance(module, DiffusionUNetResnetBlock)]:
            block.__class__ = _ModulatedBlock
            block.time_emb_proj = nn.Linear(block.emb_channels + width, 2 * block.out_channels)

    def forward(  # type: ignore[override]
        self, x: Tensor, timesteps: Tensor, context: Tensor, *, spacing_tensor: Tensor
    ) -> Tensor:
        """``context`` is (B, tokens, width), and ``spacing_tensor`` (B, 3) in hundredths of a millimetre."""
        both: Any = spacing_tensor, self.adagn_context_embed(context.mean(dim=1))
        return super().forward(x, timesteps, context, spacing_tensor=both)
