"""Whether each lesion of a mask shows in its image."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

_RIM = 2  # Voxels.


def lesion_contrasts(image: Tensor, label: Tensor, lesions: Iterable[int]) -> Tensor:
    """A row for each connected lesion of an (X, Y, Z) label map: its label, its longest side in voxels, and its mean
    in the (X, Y, Z) image less the median of the rim around it."""
    values, labels, rows = image.numpy(), label.numpy(), []
    for lesion in lesions:
        pieces, _ = ndimage.label(labels == lesion, np.ones((3, 3, 3)))
        for number, box in enumerate(ndimage.find_objects(pieces), start=1):
            wider = tuple(slice(max(axis.start - _RIM, 0), axis.stop + _RIM) for axis in box)
            inside = pieces[wider] == number
            rim = ndimage.binary_dilation(inside, iterations=_RIM) & (pieces[wider] == 0)
            if rim.any():
                contrast = values[wider][inside].mean() - np.median(values[wider][rim])
                rows.append([lesion, max(axis.stop - axis.start for axis in box), contrast])
    return torch.tensor(np.array(rows, np.float32).reshape(-1, 3))


def drawn_lesions(contrasts: Tensor, reference: Tensor) -> list[bool]:
    """For each row of ``lesion_contrasts``, whether it has at least half the median contrast that its label has in
    ``reference``, and the same sign. Labels that ``reference`` lacks are left out."""
    typical = {int(own): reference[reference[:, 0] == own, 2].median() for own in reference[:, 0].unique()}
    return [bool(contrast / typical[int(own)] >= 0.5) for own, _, contrast in contrasts if int(own) in typical]
