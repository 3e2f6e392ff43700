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
)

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
]
