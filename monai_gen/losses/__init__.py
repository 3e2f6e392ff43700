"""Losses. Each returns one float32 value for each sample."""

from monai_gen.losses.image_space import ImageSpaceLoss
from monai_gen.losses.masked import masked_mean
from monai_gen.losses.perceptual import SliceFeatureLoss
from monai_gen.losses.reconstruction import SpectralLoss, kl_divergence
from monai_gen.losses.roi import RegionContrastiveLoss, RoiWeights

__all__ = [
    "ImageSpaceLoss",
    "RegionContrastiveLoss",
    "RoiWeights",
    "SliceFeatureLoss",
    "SpectralLoss",
    "kl_divergence",
    "masked_mean",
]
