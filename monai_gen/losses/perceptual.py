"""A perceptual loss on slices, from a pretrained 2D network."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_gen.errors import UserError
from monai_gen.losses.masked import masked_mean
from monai_gen.utils.pretrained import imagenet_normalized, load_pretrained

# A ResNet's first layers shrink a picture by 4, which would leave little of a small patch.
_SMALL_SIDE = 64


def feature_distance(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance between two feature maps, after each place's vector is scaled to unit length."""
    a, b = (F.normalize(features.float(), dim=1, eps=1e-6) for features in (first, second))
    return masked_mean((a - b).square().sum(1, True))


class SliceFeatureLoss(nn.Module):
    """The squared distance between unit-length features of slices across each axis, for images in about 0-1.

    Args:
        network: a Hugging Face ResNet, RegNet or BiT by name or folder, or such a model.
        stages: how many of its stages are compared. The early ones see texture, and the others are not kept.
        slices: how many are taken across each axis of a volume, evenly spread.
    """

    def __init__(self, network: Any = "microsoft/resnet-50", *, stages: int = 2, slices: int = 4) -> None:
        super().__init__()
        model = load_pretrained(network, setting="perceptual_network") if isinstance(network, str | Path) else network
        if not (hasattr(model, "embedder") and hasattr(getattr(model, "encoder", None), "stages")):
            raise UserError(
                f"perceptual_network is a {type(model).__name__}. Name a ResNet, such as microsoft/resnet-50."
            )
        self.layers = nn.ModuleList([model.embedder, *model.encoder.stages[:stages]]).requires_grad_(False)
        self.slices = slices

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        self.layers.eval()
        distances = []
        for predicted, wanted in zip(self._views(prediction), self._views(target), strict=True):
            for layer in self.layers:
                predicted, wanted = layer(predicted), layer(wanted)
                distances.append(feature_distance(predicted, wanted).view(len(target), -1).mean(1))
        return torch.stack(distances).mean(0)

    def _views(self, images: Tensor) -> list[Tensor]:
        """For each plane, (B * C * slices, 3, height, width)."""
        stacks = [images] if images.ndim == 4 else [self._spread(images.movedim(axis, 2)) for axis in (2, 3, 4)]
        views = [stack.flatten(0, -3)[:, None] for stack in stacks]
        if max(images.shape[2:]) <= _SMALL_SIDE:
            views = [F.interpolate(view, scale_factor=2.0, mode="bilinear") for view in views]
        return [imagenet_normalized(view) for view in views]

    def _spread(self, images: Tensor) -> Tensor:
        # An odd step meets every place within the decoder's blocks of voxels.
        step = images.shape[2] // self.slices // 2 * 2 + 1
        return images[:, :, step // 2 :: step][:, :, : self.slices]
