"""Losses. Each returns one float32 value for each sample."""

from monai_gen.losses.roi import RoiWeights

__all__ = ["RoiWeights"]
