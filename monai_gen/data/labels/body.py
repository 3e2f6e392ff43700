"""The outline of the body in a CT, as a label around the others."""

import numpy as np
from scipy import ndimage

from monai_gen.data.volume import Volume

BODY_HU = -800
_TABLE_THICKNESS_MM = 6.0
# A region whose median is above this may be a lung. Tissue under this share of the largest piece is a speck.
_OPEN_AIR_HU, _SPECK = -950, 0.002


def body_mask(ct: Volume) -> np.ndarray:
    """Voxels above -800 HU in a RAS CT, without the table, and with the lungs and other enclosed air."""
    tissue = ct.array[0] > BODY_HU
    # Opening within each slice cuts thin things from the body: the table's shell, sheets and tubes.
    size = [2 * max(round(_TABLE_THICKNESS_MM / spacing), 1) + 1 for spacing in ct.spacing[:2]] + [1]
    pieces, count = ndimage.label(ndimage.maximum_filter(ndimage.minimum_filter(tissue, size), size))
    if not count:
        return np.zeros_like(tissue)
    volumes = np.bincount(pieces.ravel())[1:]
    # Arms and legs can be pieces of their own. They are thick, where what is left of a table is flat.
    heights = np.array([box[1].stop - box[1].start for box in ndimage.find_objects(pieces)]) * ct.spacing[1]
    widths = np.array([box[0].stop - box[0].start for box in ndimage.find_objects(pieces)]) * ct.spacing[0]
    kept = (volumes == volumes.max()) | ((volumes > 0.02 * volumes.max()) & (widths < 3 * heights))
    body = ndimage.maximum_filter(np.r_[False, kept][pieces], (3, 3, 1)) & tissue
    return np.stack([ndimage.binary_fill_holes(plane) for plane in np.moveaxis(body, 2, 0)], axis=2)


def open_air(ct: np.ndarray, label: np.ndarray) -> np.ndarray:
    """The air around the body in a RAS CT, with the specks in it. Labels and enclosed air are no part of it."""
    pieces, _ = ndimage.label(ct > BODY_HU)
    volumes = np.bincount(pieces.ravel())
    volumes[0] = 0
    body = (volumes > _SPECK * volumes.max())[pieces] | (label > 0)
    air = np.zeros_like(body)
    for z in range(ct.shape[2]):
        regions, count = ndimage.label(~ndimage.binary_fill_holes(body[..., z]))
        if count:
            medians = ndimage.median(ct[..., z], regions, np.arange(1, count + 1))
            air[..., z] = np.r_[False, medians < _OPEN_AIR_HU][regions]
    return air


def with_body(label: Volume, ct: Volume, body_label: int) -> Volume:
    """The label map, on any grid, with ``body_label`` wherever it has background inside the body of a RAS CT in HU."""
    body = Volume(body_mask(ct)[None].view(np.uint8), ct.affine)
    inside = body if body.has_grid(label.shape, label.affine) else body.resampled(label.shape, label.affine)
    array = label.array.astype(np.int16 if body_label > 255 else label.array.dtype)
    array[(array == 0) & (inside.array > 0)] = body_label
    return Volume(array, label.affine)
