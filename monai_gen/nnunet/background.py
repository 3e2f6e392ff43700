"""The background of samples, where the real scans have exact zeros.

nnU-Net standardises each MR scan by its own mean and deviation, so the samples' scale of 0-1000 does not matter. But it
first crops a scan to its non-zero voxels, and for skull-stripped data it standardises over those alone. A model that
records its scans' zero background gives samples with one. Other samples get it here, or their tissue would come out far
brighter than the real scans'.
"""

import logging
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from monai_gen.data.tissue import TISSUE_LEVEL, background_of

logger = logging.getLogger(__name__)

# Below this median share, nnU-Net standardises over the non-zero voxels.
_CROPPED_SHARE = 0.75


def occupied_share(array: np.ndarray) -> float:
    """The share of a (C, X, Y, Z) scan that the box around its non-zero voxels takes."""
    (box,) = ndimage.find_objects(array.any(axis=0).view(np.uint8))
    return float(np.prod([side.stop - side.start for side in box]) / array[0].size)


class BackgroundRemoval:
    """Sets a sample to zero outside its tissue.

    Args:
        enabled: by default, where nnU-Net would standardise the real scans over their non-zero voxels.
        threshold: tissue is brighter than the border by this share of the way to the 99.5th percentile.
    """

    def __init__(self, *, enabled: bool | None = None, threshold: float = TISSUE_LEVEL) -> None:
        self.enabled, self.threshold = enabled, threshold

    def applies(self, occupied: Sequence[float], channel_names: Sequence[str]) -> bool:
        """For real scans with these ``occupied_share`` and channels."""
        if self.enabled is not None:
            return self.enabled
        cropped = bool(np.median(occupied) < _CROPPED_SHARE) and "CT" not in channel_names
        if cropped:
            logger.info(
                "The real scans are zero outside their tissue, and nnU-Net standardises within it. So the samples "
                "that have no zero background are given one. --clear_background false leaves them."
            )
        return cropped

    def __call__(self, image: np.ndarray, label: np.ndarray) -> np.ndarray:
        """Both are (C, X, Y, Z). Labelled voxels, and whatever tissue encloses, stay."""
        return np.where(background_of(image, label[0], level=self.threshold), 0, image)
