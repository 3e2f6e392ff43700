"""Extra attention to regions of interest, which are drawn at image resolution and scored on latents."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_gen.losses.masked import masked_mean
from monai_gen.losses.pooling import dilated, max_pooled


def _any_within(mask: Tensor, shape: Sequence[int]) -> Tensor:
    """1 for each latent voxel that covers a marked image voxel."""
    return max_pooled(mask.bool(), shape).float()


class RoiWeights:
    """Loss weights on the latent grid: ``weight`` over ``labels``, and 1 elsewhere.

    Args:
        labels: the ids of the structures, such as lesions.
        weight: the factor on their loss. It may be below 1.
        resize: ``pool`` marks every latent voxel that a label touches. ``nearest`` is MAISI's rule, which misses most
            lesions under 4 voxels across.

    Example::

        weights = RoiWeights([2], 10)(label, latent.shape[2:])
    """

    def __init__(self, labels: Sequence[int], weight: float, *, resize: Literal["pool", "nearest"] = "pool") -> None:
        self.labels, self.weight, self.resize = [int(label) for label in labels], weight, resize

    def __call__(self, label: Tensor, shape: Sequence[int]) -> Tensor:
        """(B, 1, *shape) weights from a (B, 1, X, Y, Z) label map."""
        if self.resize == "nearest":
            label = F.interpolate(label if label.dtype == torch.uint8 else label.float(), tuple(shape), mode="nearest")
        inside = torch.zeros_like(label, dtype=torch.bool)
        for value in self.labels:
            if label.dtype != torch.uint8 or value < 256:  # A larger value would wrap round.
                inside |= label == value
        return 1 + (self.weight - 1) * _any_within(inside, shape)


class RegionContrastiveLoss(nn.Module):
    """MAISI v2's term (arXiv 2508.05772): removing a lesion from the mask should change the lesion, and only that.

    Args:
        margin: the difference inside the lesion beyond which nothing is gained.
    """

    def __init__(self, margin: float = 2.0) -> None:
        super().__init__()
        self.margin = margin

    def forward(
        self, prediction: Tensor, without_roi: Tensor, target: Tensor, roi: Tensor, valid: Tensor | None = None
    ) -> Tensor:
        """``without_roi`` is the prediction for the lesion-free mask; ``roi`` marks the image voxels that changed."""
        shape, valid = prediction.shape[2:], torch.ones_like(target[:, :1]) if valid is None else valid
        inside = _any_within(roi, shape) * valid
        outside = (1 - _any_within(dilated(roi > 0), shape)) * valid
        contrast = masked_mean((prediction - without_roi).abs(), inside)
        return masked_mean((without_roi - target).abs(), outside) - contrast.clamp(max=self.margin)
