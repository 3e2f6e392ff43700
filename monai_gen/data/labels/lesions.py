"""Edits of (X, Y, Z) label maps: removing lesions, varying them, and clearing stray islands."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from scipy import ndimage

Box = tuple[slice, ...]

_NEIGHBOURS = np.ones((3, 3, 3), dtype=bool)
_SHELL_WIDTH = 2
_SMALLEST_PIECE = 27
_PLACEMENT_TRIES = 20
_SHARE_KEPT_IN_ORGAN = 0.8


def _grown(box: Box, margin: int) -> Box:
    return tuple(slice(max(axis.start - margin, 0), axis.stop + margin) for axis in box)


def _components(label: np.ndarray, value: int) -> Iterator[tuple[Box, np.ndarray]]:
    """Each connected piece of a label: a box with room for a shell, and the piece within it."""
    for whole in ndimage.find_objects((label == value).view(np.uint8)):
        whole = _grown(whole, _SHELL_WIDTH)
        pieces, _ = ndimage.label(label[whole] == value, _NEIGHBOURS)
        for number, box in enumerate(ndimage.find_objects(pieces), start=1):
            box = _grown(box, _SHELL_WIDTH)
            pairs = zip(whole, box, pieces[box].shape, strict=True)
            yield (
                tuple(slice(a.start + b.start, a.start + b.start + size) for a, b, size in pairs),
                pieces[box] == number,
            )


def _commonest_around(region: np.ndarray, piece: np.ndarray, among: Sequence[int], never: Collection[int]) -> int:
    """The commonest label in a shell around ``piece``, from ``among`` if any of those is there."""
    if len(among) == 1:
        return among[0]
    shell = region[ndimage.binary_dilation(piece, _NEIGHBOURS, iterations=_SHELL_WIDTH) & ~piece]
    for candidates in (shell[np.isin(shell, among)], shell[~np.isin(shell, list(never))]):
        if len(candidates):
            return int(np.bincount(candidates).argmax())
    return among[0] if among else 0


def remove_lesions(label: np.ndarray, hosts: Mapping[int, Sequence[int]]) -> np.ndarray:
    """Fill each lesion with its host. ``hosts`` maps a lesion's label to those it may lie in; empty means any."""
    result = label.copy()
    for value, among in hosts.items():
        for box, piece in _components(label, value):
            result[box][piece] = _commonest_around(label[box], piece, among, hosts)
    return result


def remove_islands(label: np.ndarray, *, single: Collection[int] = ()) -> np.ndarray:
    """Fill small pieces with what surrounds them. Labels in ``single`` keep only their largest piece."""
    result = label.copy()
    for value, box in enumerate(ndimage.find_objects(label), start=1):
        if box is None:
            continue
        region = result[_grown(box, _SHELL_WIDTH)]
        pieces = sorted(_components(region, value), key=lambda found: -found[1].sum())
        for inner, piece in pieces[1:]:
            if value in single or piece.sum() < _SMALLEST_PIECE:
                region[inner][piece] = _commonest_around(region[inner], piece, (), (value,))
    return result


def vary_lesions(
    label: np.ndarray,
    hosts: Mapping[int, Sequence[int]],
    rng: np.random.Generator,
    *,
    spacing: Sequence[float],
    scale: Sequence[float] = (0.8, 1.25),
    shift_mm: float = 10.0,
) -> np.ndarray:
    """Resize each lesion by a factor within ``scale`` and move it up to ``shift_mm`` an axis, inside its organ.

    A lesion for which no such place is found stays as it was.
    """
    healthy = remove_lesions(label, hosts)
    result = healthy.copy()
    for value in hosts:
        for box, piece in _components(label, value):
            organ = healthy[box][piece][0]
            corner = np.array([axis.start for axis in box])
            centre = np.array(ndimage.center_of_mass(piece))
            points = np.argwhere(piece) + corner
            for _ in range(_PLACEMENT_TRIES):
                factor = rng.uniform(scale[0], scale[1])
                zoomed = ndimage.zoom(piece.astype(np.float32), factor, order=1, grid_mode=True, mode="nearest") >= 0.5
                shift = rng.uniform(-shift_mm, shift_mm, 3) / spacing
                moved = np.argwhere(zoomed) + np.rint(corner + (centre + 0.5) * (1 - factor) + shift).astype(int)
                kept = moved[((moved >= 0) & (moved < label.shape)).all(axis=1)]
                kept = kept[healthy[*kept.T] == organ]
                if len(kept) and len(kept) >= _SHARE_KEPT_IN_ORGAN * len(moved):
                    points = kept
                    break
            result[*points.T] = value
    return result
