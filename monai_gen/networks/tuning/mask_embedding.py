"""The ControlNet's embedding of a label map."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from monai.networks.nets.controlnet import ControlNetConditioningEmbedding
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from monai_gen.errors import UserError
from monai_gen.utils.host_copies import on_host

_SLAB_VOXELS = 2**22


@dataclass(frozen=True)
class EmbeddedControl:
    """An embedding that is already computed, which ``MaskEmbedding`` passes through."""

    features: Tensor


def bit_planes(label: Tensor, bits: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """(B, 1, X, Y, Z) whole numbers as (B, bits, X, Y, Z) zeros and ones, least significant first."""
    check_label_range(label, bits)
    return _planes(label, bits, dtype)


def check_label_range(label: Tensor, bits: int) -> None:
    """Refuse a label map whose values do not fit in ``bits`` planes."""
    if label.dtype == torch.uint8 and bits >= 8:
        return
    values = on_host(label)
    low, high = int(values.min()), int(values.max())
    if low < 0 or high >= 2**bits:
        raise UserError(
            f"A mask has labels from {int(low)} to {int(high)}, but the ControlNet reads 0-{2**bits - 1}. "
            "Renumber them."
        )


def _planes(label: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    label = label if bits <= 8 else label.int()
    shifts = torch.arange(bits, device=label.device, dtype=label.dtype)
    if not label.is_cpu or label.ndim == 4:  # Channels-last planes would turn every layer after them to that layout.
        return ((label[:, :1] >> shifts.view(-1, *[1] * (label.ndim - 2))) & 1).to(dtype).contiguous()
    return ((label[:, 0, ..., None] >> shifts) & 1).to(dtype).movedim(-1, 1)


def embedding_factors(embedding: Any) -> list[int]:
    """How much it shrinks each axis."""
    layers = (embedding.conv_in.conv, *(block.conv for block in embedding.blocks))
    return [math.prod(strides) for strides in zip(*(layer.stride for layer in layers), strict=True)]


class MaskEmbedding(ControlNetConditioningEmbedding):
    """MONAI's embedding, which also takes a label map in place of its bit planes, or a finished embedding."""

    checkpointing = False

    def forward(self, conditioning: Tensor | EmbeddedControl) -> Tensor:
        if isinstance(conditioning, EmbeddedControl):
            return conditioning.features
        if conditioning.is_floating_point():
            return super().forward(conditioning)
        # Elsewhere the check would wait for the device or split the graph, and ``Denoiser.inputs`` has made it.
        if conditioning.is_cpu and not torch.compiler.is_compiling():
            check_label_range(conditioning, self.conv_in.in_channels)
        training = torch.is_grad_enabled()
        if training and not self.checkpointing:
            return self._embed(conditioning)
        # Bit planes take 32 bytes a voxel. With no normalisation here, slabs and a halo give the same result.
        factor = embedding_factors(self)[0]
        thickness = factor * (4 if training else max(_SLAB_VOXELS // conditioning[:, 0, 0].numel() // factor, 8))
        halo, slabs = 3 * 2 ** (len(self.blocks) // 2), []
        for start in range(0, conditioning.shape[2], thickness):
            low = max(start - halo, 0)
            label = conditioning[:, :, low : start + thickness + halo]
            features = checkpoint(self._embed, label, use_reentrant=False) if training else self._embed(label)
            slabs.append(features[:, :, (start - low) // factor :][:, :, : thickness // factor])
        return torch.cat(slabs, dim=2)

    def _embed(self, label: Tensor) -> Tensor:
        device = label.device.type
        reduced = not label.is_meta and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if reduced else torch.float32
        return super().forward(_planes(label, self.conv_in.in_channels, dtype))
