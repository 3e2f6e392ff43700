"""From what MAISI's mask decoder draws to a plausible (X, Y, Z) mask in its CT labels."""

from collections.abc import Collection

import numpy as np
from scipy import ndimage

from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.lesions import remove_islands, remove_lesions

_LIVER, _HEPATIC_VESSEL, _BONE_LESION, _AIRWAY = 1, 25, 128, 132
_HOSTS = ct_labels.LESION_HOSTS | {_BONE_LESION: ct_labels.BONES, ct_labels.KIDNEY_MASS: (5, 14)}
_SINGLE_TUMORS = (23, 24, 27)
_SOLID_ORGANS = (1, *range(3, 11), 12, 13, 14, *ct_labels.LUNG_LOBES)
# A bone lesion may cut a vertebra in two.
_WHOLE_WITHOUT_BONE_LESION = tuple(range(33, 60))
_BOWEL, _GUT = (19, 62), (12, 13, 19, 27, 62)
_CUBE = np.ones((3, 3, 3), bool)


def _largest_piece(region: np.ndarray) -> np.ndarray:
    pieces, count = ndimage.label(region, _CUBE)
    return pieces == 1 + np.bincount(pieces[region])[1:].argmax() if count else region


def _close_gaps(label: np.ndarray, values: Collection[int], keep: Collection[int]) -> None:
    """In place, give each of ``values`` its gaps of up to two voxels, except where one of ``keep`` lies."""
    boxes = ndimage.find_objects(label, max_label=max(values, default=1))
    for value in values:
        if (box := boxes[value - 1]) is not None:
            region = label[box]
            closed = ndimage.maximum_filter(np.pad(region == value, 1), 3)
            region[ndimage.minimum_filter(closed, 3)[1:-1, 1:-1, 1:-1] & ~np.isin(region, list(keep))] = value


def clean_ct_mask(label: np.ndarray, *, tumors: Collection[int] = ()) -> np.ndarray:
    """One body, with each solid organ and the gut in one piece, and no tumour but ``tumors``.

    The kidney mass counts as a tumour. Hepatic vessels become liver.
    """
    # Without its outermost voxels, the body comes apart from what hangs on it by a thread.
    core = _largest_piece(ndimage.minimum_filter(label > 0, 3, mode="constant"))
    label = label * ndimage.maximum_filter(core, 3)
    label[label == _HEPATIC_VESSEL] = _LIVER
    unwanted = {*ct_labels.TUMORS, ct_labels.KIDNEY_MASS} - set(tumors)
    label = remove_lesions(label, {value: _HOSTS[value] for value in sorted(unwanted)})
    _close_gaps(label, tumors, keep=())
    organs = _SOLID_ORGANS + _WHOLE_WITHOUT_BONE_LESION * (_BONE_LESION not in tumors)
    label = remove_islands(label, single=(*organs, *_SINGLE_TUMORS))
    label[np.isin(label, _BOWEL) & ~_largest_piece(np.isin(label, _GUT))] = ct_labels.BODY_LABEL
    _close_gaps(label, organs, keep=(*tumors, _AIRWAY))
    return label * _largest_piece(label > 0)
