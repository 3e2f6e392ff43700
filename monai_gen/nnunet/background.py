"""The background of samples, where the real scans have exact zeros.

nnU-Net standardises each MR scan by its own mean and deviation, so the samples' scale of 0-1000 does not matter. But it
first crops a scan to its non-zero voxels, and for skull-stripped data it standardises over those alone. A generator's
background is never exactly zero, so its tissue would come out far brighter than the real scans'.
"""

import logging
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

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

    def __init__(self, *, enabled: bool | None = None, threshold: float = 0.1) -> None:
        self.enabled, self.threshold = enabled, threshold

    def applies(self, occupied: Sequence[float], channel_names: Sequence[str]) -> bool:
        """For real scans with these ``occupied_share`` and channels."""
        if self.enabled is not None:
            return self.enabled
        cropped = bool(np.median(occupied) < _CROPPED_SHARE) and "CT" not in channel_names
        if cropped:
            logger.info(
                "The real scans are zero outside their tissue, and nnU-Net standardises within it. So the samples' "
                "background is set to zero too. --clear_background false keeps it."
            )
        return cropped

    def __call__(self, image: np.ndarray, label: np.ndarray) -> np.ndarray:
        """Both are (C, X, Y, Z). Labelled voxels, and whatever tissue encloses, stay."""
        tissue = np.zeros(image.shape[1:], bool)
        for channel in image:
            # A thin stack's first and last slices are no border.
            faces = [channel.take((0, -1), axis).ravel() for axis in np.argsort(channel.shape, kind="stable")[1:]]
            border = np.median(np.concatenate(faces))
            smooth = ndimage.uniform_filter(channel, 3)
            bright = border + self.threshold * (np.percentile(channel, 99.5) - border)
            tissue |= (channel > bright) & (smooth > bright)
        tissue = ndimage.binary_fill_holes((tissue | (label[0] > 0)).squeeze()).reshape(tissue.shape)
        return np.where(tissue, image, 0) if tissue.any() else image
