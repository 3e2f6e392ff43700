"""Measures of image quality."""

from monai_gen.metrics.fidelity import psnr, ssim
from monai_gen.metrics.intensity import intensity_faults

__all__ = ["intensity_faults", "psnr", "ssim"]
