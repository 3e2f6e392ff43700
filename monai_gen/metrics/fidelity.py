"""How close a reconstruction is to its image. Volumes are (B, C, X, Y, Z) with a data range of 1."""

import torch
import torch.nn.functional as F
from monai.metrics.regression import compute_ssim_and_cs
from torch import Tensor

from monai_gen.losses import masked_mean

_SSIM_WINDOW = 7


def psnr(prediction: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
    """Each sample's PSNR in dB, over the voxels where ``valid`` is 1."""
    return -10 * torch.log10(masked_mean((prediction - target).square(), valid).clamp(min=1e-12))


def ssim(prediction: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
    """Each sample's mean SSIM in Gaussian windows of 7 voxels, over the windows that lie wholly in ``valid``."""
    window = [min(_SSIM_WINDOW, size) for size in target.shape[2:]]
    values, _ = compute_ssim_and_cs(prediction, target, spatial_dims=3, kernel_size=window, kernel_sigma=[1.5] * 3)
    return masked_mean(values, None if valid is None else -F.max_pool3d(-valid, window, stride=1))
