"""Which labels are one piece, and the removal of their other pieces."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from monai_gen.data.training.dataset import TrainingData

# A label counts as one piece in a scan if its largest holds this share of it.
_ONE_PIECE = 0.97
# Of the labelled scans. Among many, a few have a shifted slice or a stray stroke.
_NEARLY_ALL = 0.95
# A voxel counts half at a probability of 0.986.
_SURE_POWER = 50


def pieces_of(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbered pieces of a boolean volume, and the size of each. Number 0, the outside, has none."""
    pieces = ndimage.label(inside, np.ones((3, 3, 3)))[0]
    return pieces, np.bincount(pieces[inside], minlength=1)


def _largest_share(inside: np.ndarray) -> float:
    sizes = pieces_of(inside)[1]
    return float(sizes.max() / sizes.sum()) if sizes.any() else 1.0


def _is_one_piece(inside: np.ndarray) -> bool:
    return _largest_share(inside) >= _ONE_PIECE


def _label_maps(data: TrainingData) -> Iterator[np.ndarray]:
    return (label.array[0] for label in filter(None, map(data.network_label, data.train)))


def _nearly_all(answers: Sequence[bool]) -> bool:
    return sum(answers) >= _NEARLY_ALL * len(answers)


def one_piece_labels(data: TrainingData) -> list[int]:
    """Those that are one piece in nearly all labelled training scans that have them, and no lesion."""
    whole: dict[int, list[bool]] = {value: [] for value in set(data.labels) - {0, *data.roi_labels}}
    for label in _label_maps(data):
        for value, box in enumerate(ndimage.find_objects(label), start=1):
            if box is not None and value in whole:
                whole[value].append(_is_one_piece(label[box] == value))
    return sorted(value for value, answers in whole.items() if _nearly_all(answers))


def are_joined(data: TrainingData, labels: Sequence[int]) -> bool:
    """Whether these are several, and together one piece in nearly all labelled training scans."""
    return len(labels) > 1 and _nearly_all([_is_one_piece(np.isin(label, labels)) for label in _label_maps(data)])


def keep_largest_pieces(found: np.ndarray, labels: Sequence[int]) -> None:
    """In place, each of ``labels`` keeps only its largest piece."""
    for label in labels:
        pieces, sizes = pieces_of(found == label)
        found[(pieces > 0) & (pieces != sizes.argmax())] = 0


def keep_joined_pieces(found: np.ndarray, labels: Sequence[int], probability: np.ndarray) -> None:
    """In place, ``labels`` together keep one piece, and then each keeps its piece that touches the others most.

    A false piece may be the larger, but is seldom sure of all the labels. So the first has the largest shares of each
    label's voxels, and in both choices the sure voxels count most.
    """
    pieces, sizes = pieces_of(np.isin(found, labels))
    shares = np.zeros(len(sizes))
    for inside in (found == label for label in labels):
        weights = probability[inside].astype(float) ** _SURE_POWER
        shares += np.bincount(pieces[inside], weights / weights.sum(), len(sizes))
    found[(pieces > 0) & (pieces != shares.argmax())] = 0
    for box in ndimage.find_objects(np.isin(found, labels).view(np.uint8)):
        part, weights = found[box], probability[box].astype(float) ** _SURE_POWER
        # The least doubtful first, so that a false piece gains nothing by touching another label's false one.
        for label in sorted(labels, key=lambda own: -_largest_share(part == own)):
            pieces, sizes = pieces_of(inside := part == label)
            beside = inside & ndimage.binary_dilation(np.isin(part, labels) & ~inside)
            contacts = np.bincount(pieces[beside], weights[beside], len(sizes))
            part[inside & (pieces != np.lexsort([sizes, contacts])[-1])] = 0
