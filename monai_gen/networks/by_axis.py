"""An autoencoder and a ControlNet whose compression differs by axis, for scans with thick slices.

The ``networks.json`` of an export to MAISI's layout names both classes by this module's path, so they must stay here.
"""

import math
from collections.abc import Sequence
from typing import Any

from einops import rearrange
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.networks.nets import AutoencoderKL
from torch import Tensor

_PATTERNS = {
    2: ("b c (x i) (y j)", "b (c i j) x y"),
    3: ("b c (x i) (y j) (z k)", "b (c i j k) x y z"),
}


class FoldedAutoencoder(AutoencoderKL):
    """MONAI's autoencoder on an image whose blocks of ``fold`` voxels have become channels, which loses nothing.

    Its own layers still halve every axis, so they can be streamed.
    """

    def __init__(self, *, fold: Sequence[int], in_channels: int = 1, out_channels: int = 1, **arguments: Any) -> None:
        block = math.prod(fold)
        super().__init__(in_channels=in_channels * block, out_channels=out_channels * block, **arguments)
        self.fold = tuple(fold)

    def folded(self, image: Tensor) -> Tensor:
        return rearrange(image, " -> ".join(_PATTERNS[len(self.fold)]), **dict(zip("ijk", self.fold, strict=False)))

    def unfolded(self, blocks: Tensor) -> Tensor:
        pattern = " -> ".join(reversed(_PATTERNS[len(self.fold)]))
        return rearrange(blocks, pattern, **dict(zip("ijk", self.fold, strict=False)))

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return super().encode(self.folded(x))

    def decode(self, z: Tensor) -> Tensor:
        return self.unfolded(super().decode(z))


def shrink_by_axis(embedding: Any, factor: Sequence[int]) -> None:
    """Let a ControlNet's mask embedding shrink each axis by its own factor. Coarse axes are halved last."""
    for left, block in enumerate(reversed(embedding.blocks[1::2])):
        block.conv.stride = tuple(2 if own > 2**left else 1 for own in factor)


class ByAxisControlNet(ControlNetMaisi):
    """MAISI's ControlNet, whose mask embedding shrinks each axis by its own ``factor``."""

    def __init__(self, *, factor: Sequence[int], **arguments: Any) -> None:
        super().__init__(**arguments)
        shrink_by_axis(self.controlnet_cond_embedding, factor)
