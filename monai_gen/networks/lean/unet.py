"""``LeanControlNet`` and ``LeanUNet``, which share the way down."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from monai.networks.layers import Conv
from monai.networks.nets.controlnet import ControlNetConditioningEmbedding
from monai.networks.nets.diffusion_model_unet import zero_module
from torch import Tensor, nn

from monai_gen.networks.architecture import register_network
from monai_gen.networks.by_axis import shrink_by_axis
from monai_gen.networks.lean.layers import (
    CrossAttention,
    Down,
    FeedForward,
    GatedConvolution,
    Level,
    SelfAttention,
    Steering,
    Up,
)

_WAVES = 16
# Radians for each of a scheduler's 1,000 timesteps, as powers of ten.
_SLOWEST, _FASTEST = -3, -1
# The side of a window of attention, by the number of axes. Each has about a thousand tokens.
_WINDOWS = {2: 32, 3: 10}


class _Encoder(nn.Module):
    """The embeddings and the way down. ``LeanUNet`` describes the arguments."""

    augmentation_layer = "time_embed"

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        channels: Sequence[int],
        num_res_blocks: int,
        attention_levels: Sequence[bool] | None,
        level_strides: Sequence[Sequence[int]] | None,
        context_width: int | None,
        num_class_embeds: int | None,
        vector_widths: dict[str, int],
    ) -> None:
        super().__init__()
        levels = len(channels)
        self.strides = level_strides or [[2] * spatial_dims] * (levels - 1)
        self.attends = [False] * (levels - 1) + [True] if attention_levels is None else attention_levels
        if spatial_dims not in _WINDOWS or levels < 2 or num_res_blocks < 1:
            raise ValueError("it needs spatial_dims of 2 or 3, two or more channels, and one or more num_res_blocks")
        if len(self.attends) != levels or [len(stride) for stride in self.strides] != [spatial_dims] * (levels - 1):
            raise ValueError(
                f"{levels} channels need {levels} attention_levels, and {levels - 1} level_strides for all axes"
            )
        self.spatial_dims, self.in_channels, self.channels = spatial_dims, in_channels, channels
        self.context_width, self.embedding_width = context_width, max(2 * channels[0], 2 * _WAVES)
        self.size_multiple = math.lcm(*map(math.prod, zip(*self.strides, strict=True)))
        optional = {"context": context_width, "class_labels": num_class_embeds, **vector_widths}
        self.accepts = frozenset({"concat", "residuals", *(name for name, on in optional.items() if on)})

        width = self.embedding_width
        self.time_embed = nn.Linear(2 * _WAVES, width)
        self.class_embed = zero_module(nn.Embedding(num_class_embeds, width)) if num_class_embeds else None
        sizes = {"context": context_width, **vector_widths}
        self.vector_embeds = nn.ModuleDict({name: nn.Linear(size, width) for name, size in sizes.items() if size})
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.conv_in = Conv[Conv.CONV, spatial_dims](in_channels, channels[0], 1)
        counts = [-(-num_res_blocks // 2), *[num_res_blocks] * (levels - 1)]
        self.down_levels = nn.ModuleList(self._level(depth, count) for depth, count in enumerate(counts))
        self.downs = nn.ModuleList(Down(*two, step) for two, step in zip(pairwise(channels), self.strides, strict=True))

    def _level(self, depth: int, count: int) -> Level:
        sizes, deepest = (self.channels[depth], self.embedding_width), depth == len(self.strides)
        # An axis that is not halved next is still the coarse one, so its neighbours are far away.
        kernel = [3] * self.spatial_dims if deepest else [3 if step > 1 else 1 for step in self.strides[depth]]
        level = Level()
        for _ in range(count):
            level.append(GatedConvolution(*sizes, kernel))
            if self.attends[depth]:
                level.append(SelfAttention(*sizes, _WINDOWS[self.spatial_dims]))
            if self.context_width and (self.attends[depth] or deepest):
                level.append(CrossAttention(*sizes, self.context_width))
            if depth:
                level.append(FeedForward(*sizes))
        return level

    def _steering(self, timesteps: Tensor, inputs: dict[str, Any]) -> Steering:
        needed = [*self.vector_embeds, *(["class_labels"] if self.class_embed else [])]
        if missing := [name for name in needed if inputs.get(name) is None]:
            raise ValueError(f"{type(self).__name__} was built to read {' and '.join(missing)}, and was given none.")
        angles = timesteps.float()[:, None] * 10 ** torch.linspace(_SLOWEST, _FASTEST, _WAVES, device=timesteps.device)
        embedding = self.time_embed(torch.cat([angles.sin(), angles.cos()], dim=1))
        if self.class_embed:
            embedding = embedding + self.class_embed(inputs["class_labels"])
        for name, layer in self.vector_embeds.items():
            embedding = embedding + layer(inputs[name].mean(1) if name == "context" else inputs[name])
        return Steering(self.embed(embedding)[:, *[None] * self.spatial_dims], inputs.get("context"))

    def _descend(self, x: Tensor, steering: Steering) -> list[Tensor]:
        """Each level's output, from that of the input layer."""
        outputs = [self.down_levels[0](x.movedim(1, -1).contiguous(), steering)]
        for depth, down in enumerate(self.downs, start=1):
            outputs.append(self.down_levels[depth](down(outputs[-1]), steering))
        return outputs


@register_network
class LeanControlNet(_Encoder):
    """A copy of a ``LeanUNet``'s way down that also reads a mask, and gives a residual for each level.

    Args:
        conditioning_embedding_in_channels, conditioning_embedding_num_channels: as in MONAI's ControlNet. Each width
            after the first halves the mask.
        factor: image voxels for each latent voxel along each axis, if the axes differ.

    The other arguments must be the U-Net's.

    Example::

        controlnet = LeanControlNet(spatial_dims=3, in_channels=4, conditioning_embedding_num_channels=[8, 16])
        denoiser = Denoiser(trained_network, RFlowScheduler(), controlnet=controlnet)
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        channels: Sequence[int] = (32, 96, 128),
        num_res_blocks: int = 2,
        attention_levels: Sequence[bool] | None = None,
        level_strides: Sequence[Sequence[int]] | None = None,
        with_conditioning: bool = False,
        cross_attention_dim: int | None = None,
        num_class_embeds: int | None = None,
        conditioning_embedding_in_channels: int = 8,
        conditioning_embedding_num_channels: Sequence[int] = (8, 16, 32),
        factor: Sequence[int] | None = None,
    ) -> None:
        sizes = spatial_dims, in_channels, channels, num_res_blocks, attention_levels, level_strides
        super().__init__(*sizes, cross_attention_dim if with_conditioning else None, num_class_embeds, {})
        self.controlnet_cond_embedding = ControlNetConditioningEmbedding(
            spatial_dims, conditioning_embedding_in_channels, channels[0], conditioning_embedding_num_channels
        )
        if factor is not None:
            shrink_by_axis(self.controlnet_cond_embedding, factor)
        self.residuals = nn.ModuleList(zero_module(nn.Linear(width, width)) for width in channels)

    def forward(
        self, x: Tensor, timesteps: Tensor, controlnet_cond: Tensor, **inputs: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        start = self.conv_in(x) + self.controlnet_cond_embedding(controlnet_cond)
        outputs = self._descend(start, self._steering(timesteps, inputs))
        *down, middle = (layer(output).movedim(-1, 1) for layer, output in zip(self.residuals, outputs, strict=True))
        return down, middle


@register_network
class LeanUNet(_Encoder):
    """A denoiser that is thin at the latent's own size, and does most of its work on coarser grids.

    Every level has narrow gated convolutions, and those after the first have wide layers that read one voxel at a
    time. Attention runs in windows, so the cost of a call is proportional to the number of voxels.

    Args:
        spatial_dims: 2 or 3.
        in_channels: the latent's channels, and after them those of concatenated conditions.
        out_channels: the latent's channels.
        channels: the width of each level.
        num_res_blocks: the number of blocks in each level, on the way down and on the way up.
        attention_levels: whether each level has attention. By default only the deepest does.
        level_strides: for each level after the first, its factor along each axis. By default every axis is halved.
            For thick slices, give their axis a 1 until the other axes have caught up.
        with_conditioning, cross_attention_dim: whether it reads ``context``, and the width of its tokens.
        num_class_embeds: the number of classes, if it reads ``class_labels``.
        include_spacing_input, include_top_region_index_input, include_bottom_region_index_input: as in MAISI's U-Net.

    Example::

        network = LeanUNet(spatial_dims=3, in_channels=4, out_channels=4, level_strides=[[2, 2, 1], [2, 2, 2]])
        denoiser = Denoiser(network, RFlowScheduler())
    """

    controlnet_class = LeanControlNet

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        channels: Sequence[int] = (32, 96, 128),
        num_res_blocks: int = 2,
        attention_levels: Sequence[bool] | None = None,
        level_strides: Sequence[Sequence[int]] | None = None,
        with_conditioning: bool = False,
        cross_attention_dim: int | None = None,
        num_class_embeds: int | None = None,
        include_spacing_input: bool = False,
        include_top_region_index_input: bool = False,
        include_bottom_region_index_input: bool = False,
    ) -> None:
        vector_widths = {
            "spacing_tensor": 3 * include_spacing_input,
            "top_region_index_tensor": 4 * include_top_region_index_input,
            "bottom_region_index_tensor": 4 * include_bottom_region_index_input,
        }
        context_width = cross_attention_dim if with_conditioning else None
        sizes = spatial_dims, in_channels, channels, num_res_blocks, attention_levels, level_strides
        super().__init__(*sizes, context_width, num_class_embeds, vector_widths)
        self.out_channels = out_channels
        self.ups = nn.ModuleList(
            Up(coarse, fine, step) for (fine, coarse), step in zip(pairwise(channels), self.strides, strict=True)
        )
        zero_module(self.ups[0])
        self.up_levels = nn.ModuleList(self._level(depth, num_res_blocks) for depth in range(len(channels) - 1))
        # At low noise the target is mostly the input itself, which then need not pass through the thin level.
        self.skip_gain = zero_module(nn.Linear(self.embedding_width, out_channels))
        self.out = zero_module(Conv[Conv.CONV, spatial_dims](channels[0], out_channels, 1))

    def forward(
        self,
        x: Tensor,
        timesteps: Tensor,
        down_block_additional_residuals: Sequence[Tensor] | None = None,
        mid_block_additional_residual: Tensor | None = None,
        **inputs: Tensor,
    ) -> Tensor:
        steering = self._steering(timesteps, inputs)
        *skips, features = self._descend(self.conv_in(x), steering)
        if down_block_additional_residuals is not None:
            skips = [a + b.movedim(1, -1) for a, b in zip(skips, down_block_additional_residuals, strict=True)]
        if mid_block_additional_residual is not None:
            features = features + mid_block_additional_residual.movedim(1, -1)
        for depth in reversed(range(len(skips))):
            features = self.up_levels[depth](skips[depth] + self.ups[depth](features), steering)
        gain = self.skip_gain(steering.embedding).movedim(-1, 1)
        return self.out(features.movedim(-1, 1)) + gain * x[:, : self.out_channels]
