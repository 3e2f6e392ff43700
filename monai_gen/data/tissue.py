"""Telling tissue from background in scans that have no fixed units, such as MR."""

import numpy as np
from scipy import ndimage

# Tissue is brighter than the background by this share of the way to the 99.5th percentile.
_TISSUE_LEVEL = 0.1
_LEAST_BACKGROUND = 0.05
_MOST_LOST, _MOST_UNLABELLED = 0.05, 0.02


def thinned(array: np.ndarray) -> np.ndarray:
    """At most 64 voxels along each of the last three axes, which is enough for a scan's statistics."""
    x, y, z = (-(-size // 64) for size in array.shape[-3:])
    return array[..., ::x, ::y, ::z]


def filled(mask: np.ndarray) -> np.ndarray:
    """An (X, Y, Z) mask with all that it encloses."""
    return ~_reaching_border(~mask)


def outer_zeros(values: np.ndarray) -> np.ndarray:
    """The zeros around an (X, Y, Z) scan, without those that its tissue happens to have."""
    return _reaching_border(values == 0)


def _border(array: np.ndarray) -> np.ndarray:
    """The voxels of four faces. A thin stack's first and last slices are no border."""
    thinnest = min((2, 1, 0), key=array.shape.__getitem__)
    return np.concatenate([array.take((0, -1), axis).ravel() for axis in range(3) if axis != thinnest])


def _reaching_border(mask: np.ndarray) -> np.ndarray:
    pieces, count = ndimage.label(mask)
    reaches = np.zeros(count + 1, bool)
    reaches[_border(pieces)] = True
    return reaches[pieces] & mask


def _brighter(values: np.ndarray, background: float) -> np.ndarray:
    """Without single bright voxels of noise."""
    level = background + _TISSUE_LEVEL * (np.percentile(values, 99.5) - background)
    return (values > level) & (ndimage.uniform_filter(values, 3) > level)


def background_of(image: np.ndarray, label: np.ndarray | None = None) -> np.ndarray:
    """What is dark around the tissue of a (C, X, Y, Z) image. Labelled voxels, and all that is enclosed, are tissue."""
    tissue = np.zeros(image.shape[1:], bool) if label is None else label > 0
    for values in image:
        tissue |= _brighter(values, np.percentile(_border(values), 25))
    return ~filled(tissue) if tissue.any() else tissue


def bright_tissue(values: np.ndarray) -> np.ndarray:
    """The voxels of a real (X, Y, Z) scan that surely are tissue, whether its background is noise or one value."""
    border = _border(values)
    level = np.median(border)
    flat = (values == 0) | ((values == level) & ((border == level).mean() > 0.5))
    outside = _reaching_border(flat)
    # A few outliers must not pull the level of the background down.
    dark = np.percentile(values, 5)
    return _brighter(np.where(outside, dark, values), dark) & ~outside


def has_zero_background(scan: np.ndarray) -> bool:
    """Whether a (C, X, Y, Z) scan is exactly zero around its tissue. Air that is dark and noisy does not count."""
    signal = np.asarray(scan.any(axis=0))
    zeros = _reaching_border(~signal)
    if zeros.mean() < _LEAST_BACKGROUND or not signal.any():
        return False
    lifted = np.where(zeros, 0, scan - scan.min(axis=(1, 2, 3), keepdims=True).clip(max=0))
    return bool((background_of(lifted) & signal).sum() <= _MOST_LOST * min(signal.sum(), zeros.sum()))


def is_all_labelled(scan: np.ndarray, label: np.ndarray) -> bool:
    """Whether an (X, Y, Z) label map covers what is not zero in its (C, X, Y, Z) scan."""
    return bool((label[scan.any(axis=0)] == 0).mean() <= _MOST_UNLABELLED)
