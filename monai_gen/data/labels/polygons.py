"""Closed contours as pixels."""

from collections.abc import Sequence

import numpy as np

# In pixels. DICOM stores coordinates as decimal text, often to a hundredth of a millimetre.
_ROUNDING = 0.02


def filled_polygons(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The pixels whose centres lie on an outline, or inside an odd number of them. Each polygon is (points, 2).

    So a contour inside another is a hole, whether outlines run between pixels or through the outermost ones.
    """
    crossings, outline = np.zeros((shape[0], shape[1] + 1), np.uint8), np.zeros(shape, bool)
    for polygon in polygons:
        start = np.where(np.abs(polygon - polygon.round()) < _ROUNDING, polygon.round(), polygon)
        end = np.roll(start, -1, axis=0)
        edges, rows, columns = _crossings(start, end, shape[0])
        is_open_end = rows == np.maximum(start[edges, 0], end[edges, 0])
        np.bitwise_xor.at(crossings, (rows, np.ceil(columns).clip(0, shape[1]).astype(int)), ~is_open_end)
        _mark(outline, rows, columns)
        _mark(outline.T, *_crossings(start[:, ::-1], end[:, ::-1], shape[1])[1:])
        corners = start[(start[:, 0] == start[:, 0].round()) & (start[:, 0] >= 0) & (start[:, 0] < shape[0])]
        _mark(outline, corners[:, 0].astype(int), corners[:, 1])
    return outline | np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1].astype(bool)


def _crossings(start: np.ndarray, end: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edge, the row and the fractional column of each place where an edge meets a row of centres."""
    first = np.ceil(np.minimum(start[:, 0], end[:, 0])).clip(0, count).astype(int)
    last = np.floor(np.maximum(start[:, 0], end[:, 0])).clip(-1, count - 1).astype(int)
    lengths = np.where(start[:, 0] == end[:, 0], 0, last + 1 - first).clip(0)
    edges = np.repeat(np.arange(len(start)), lengths)
    rows = first[edges] + np.arange(len(edges)) - np.repeat(lengths.cumsum() - lengths, lengths)
    steps = (end - start)[edges]
    return edges, rows, start[edges, 1] + (rows - start[edges, 0]) * steps[:, 1] / steps[:, 0]


def _mark(outline: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    nearest = columns.round()
    on_centre = (np.abs(columns - nearest) < 1e-6) & (nearest >= 0) & (nearest < outline.shape[1])
    outline[rows[on_centre], nearest[on_centre].astype(int)] = True
