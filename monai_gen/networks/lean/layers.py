"""The layers of ``LeanUNet``. Channels come last in their inputs, so that most of the work is matrix products.

Each normalises a voxel by itself, so its output does not depend on the size or contrast of the patch around it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from monai.networks.layers import Conv
from monai.networks.nets.diffusion_model_unet import zero_module
from torch import Tensor, nn

from monai_gen.networks.lean.attention import HEAD_WIDTH, attend, attend_in_windows, rotated

_FOLDED = {
    2: ("b (x i) (y j) c", "b x y (i j c)"),
    3: ("b (x i) (y j) (z k) c", "b x y z (i j k c)"),
}


class Steering(NamedTuple):
    """What every layer is told: the embedding (B, 1, ..., width) of the time and conditions, and any tokens."""

    embedding: Tensor
    context: Tensor | None


def normed(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class ResidualLayer(nn.Module):
    """Adds a ``branch`` of ``inner`` channels, which reads the normalised input. It starts as the identity."""

    def __init__(self, width: int, inner: int, embedding_width: int) -> None:
        super().__init__()
        self.modulation: Any = zero_module(nn.Linear(embedding_width, 2 * width))
        self.project: Any = zero_module(nn.Linear(inner, width))

    def branch(self, x: Tensor, steering: Steering) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, steering: Steering) -> Tensor:
        scale, shift = self.modulation(steering.embedding).chunk(2, dim=-1)
        return x + self.project(self.branch(torch.addcmul(shift, normed(x), 1 + scale), steering))


class GatedConvolution(ResidualLayer):
    """A convolution at half the width, which takes a quarter of the arithmetic."""

    def __init__(self, width: int, embedding_width: int, kernel: Sequence[int]) -> None:
        narrow = -(-width // 2)
        super().__init__(width, narrow, embedding_width)
        self.expand = nn.Linear(width, 2 * narrow)
        padding = tuple(side // 2 for side in kernel)
        self.convolution = Conv[Conv.CONV, len(kernel)](narrow, narrow, tuple(kernel), padding=padding)

    def branch(self, x: Tensor, steering: Steering) -> Tensor:
        features, gate = self.expand(x).chunk(2, dim=-1)
        return self.convolution(features.contiguous().movedim(-1, 1)).movedim(1, -1) * F.silu(gate + 1)


class FeedForward(ResidualLayer):
    def __init__(self, width: int, embedding_width: int) -> None:
        super().__init__(width, 2 * width, embedding_width)
        self.expand = nn.Linear(width, 2 * width)

    def branch(self, x: Tensor, steering: Steering) -> Tensor:
        return F.silu(self.expand(x))


def _in_heads(width: int) -> int:
    return math.ceil(width / HEAD_WIDTH) * HEAD_WIDTH


class SelfAttention(ResidualLayer):
    def __init__(self, width: int, embedding_width: int, window: int) -> None:
        super().__init__(width, _in_heads(width), embedding_width)
        self.expand, self.window = nn.Linear(width, 3 * _in_heads(width)), window

    def branch(self, x: Tensor, steering: Steering) -> Tensor:
        heads = self.expand(x).unflatten(-1, (-1, HEAD_WIDTH))
        query_and_key, value = heads.tensor_split([heads.shape[-2] // 3 * 2], dim=-2)
        query, key = rotated(normed(query_and_key), x.shape[1:-1]).chunk(2, dim=-2)
        return attend_in_windows(query, key, value, self.window).flatten(-2)


class CrossAttention(ResidualLayer):
    def __init__(self, width: int, embedding_width: int, context_width: int) -> None:
        super().__init__(width, _in_heads(width), embedding_width)
        self.query, self.read = nn.Linear(width, _in_heads(width)), nn.Linear(context_width, 2 * _in_heads(width))

    def branch(self, x: Tensor, steering: Steering) -> Tensor:
        query = self.query(x).flatten(1, -2).unflatten(-1, (-1, HEAD_WIDTH))
        key, value = self.read(steering.context).unflatten(-1, (-1, HEAD_WIDTH)).chunk(2, dim=-2)
        return attend(normed(query), normed(key), value).reshape(*x.shape[:-1], -1)


class Level(nn.ModuleList):
    def forward(self, x: Tensor, steering: Steering) -> Tensor:
        for layer in self:
            x = layer(x, steering)
        return x


class Down(nn.Module):
    """Folds each block of ``stride`` voxels into channels, and mixes those."""

    def __init__(self, fine_width: int, width: int, stride: Sequence[int]) -> None:
        super().__init__()
        self.mix, self.stride = nn.Linear(math.prod(stride) * fine_width, width), dict(zip("ijk", stride, strict=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(rearrange(x, " -> ".join(_FOLDED[len(self.stride)]), **self.stride))


class Up(nn.Module):
    """The way back from ``Down``."""

    def __init__(self, width: int, fine_width: int, stride: Sequence[int]) -> None:
        super().__init__()
        self.mix, self.stride = nn.Linear(width, math.prod(stride) * fine_width), dict(zip("ijk", stride, strict=False))

    def forward(self, x: Tensor) -> Tensor:
        return rearrange(self.mix(normed(x)), " -> ".join(reversed(_FOLDED[len(self.stride)])), **self.stride)
