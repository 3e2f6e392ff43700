"""Measures of image quality, as functions and as Ignite metrics."""

from monai_gen.metrics.attachable import (
    CopyRate,
    Coverage,
    Fidelity,
    FineDetail,
    FrechetDistance,
    KernelDistance,
    LabelIntensityGap,
    MaskDice,
    PairwiseSSIM,
    VolumeMetric,
)
from monai_gen.metrics.features import SliceFeatures
from monai_gen.metrics.fidelity import psnr, ssim
from monai_gen.metrics.intensity import intensity_faults

__all__ = [
    "CopyRate",
    "Coverage",
    "Fidelity",
    "FineDetail",
    "FrechetDistance",
    "KernelDistance",
    "LabelIntensityGap",
    "MaskDice",
    "PairwiseSSIM",
    "SliceFeatures",
    "VolumeMetric",
    "intensity_faults",
    "psnr",
    "ssim",
]
