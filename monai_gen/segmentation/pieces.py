"""Which labels are one piece, and the removal of their other pieces."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from monai_gen.data import TrainingData

# A label counts as one piece if its largest holds this share of it, in every labelled scan.
_ONE_PIECE = 0.97


def pieces_of(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbered pieces of a boolean volume, and the size of each. Number 0, the outside, has none."""
    pieces = ndimage.label(inside, np.ones((3, 3, 3)))[0]
    return pieces, np.bincount(pieces[inside], minlength=1)


def _is_one_piece(inside: np.ndarray) -> bool:
    sizes = pieces_of(inside)[1]
    return bool(sizes.max() >= _ONE_PIECE * sizes.sum())


def _label_maps(data: TrainingData) -> Iterator[np.ndarray]:
    return (label.array[0] for label in filter(None, map(data.network_label, data.train)))


def one_piece_labels(data: TrainingData) -> list[int]:
    """Those that are one piece in every labelled training scan, and no lesion."""
    whole = set(data.labels) - {0, *data.roi_labels}
    for label in _label_maps(data):
        for value, box in enumerate(ndimage.find_objects(label), start=1):
            if box is not None and value in whole and not _is_one_piece(label[box] == value):
                whole.remove(value)
    return sorted(whole)


def are_joined(data: TrainingData, labels: Sequence[int]) -> bool:
    """Whether these are several, and together one piece in every labelled training scan."""
    return len(labels) > 1 and all(_is_one_piece(np.isin(label, labels)) for label in _label_maps(data))


def keep_main_pieces(found: np.ndarray, labels: Sequence[int], *, joined: bool) -> None:
    """In place, each of ``labels`` keeps only its largest piece, or if ``joined`` the one most joined to the others."""
    if joined:
        pieces, sizes = pieces_of(np.isin(found, labels))
        counts = (np.bincount(pieces[found == label], minlength=len(sizes)) for label in labels)
        # By shares, so that a large false piece of one label does not outweigh a piece with all of them.
        best = np.sum([own / max(own.sum(), 1) for own in counts], axis=0).argmax()
        found[(pieces > 0) & (pieces != best)] = 0
    for label, box in enumerate(ndimage.find_objects(found), start=1):
        if box is not None and label in labels:
            part = found[tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in box)]
            pieces, sizes = pieces_of(inside := part == label)
            beside = inside & ndimage.binary_dilation(np.isin(part, labels) & ~inside) if joined else inside
            contacts = np.bincount(pieces[beside], minlength=len(sizes))
            part[inside & (pieces != np.lexsort([sizes, contacts])[-1])] = 0
