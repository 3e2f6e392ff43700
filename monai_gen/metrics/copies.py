"""The search for a scan's nearest training scan, whatever its flips, small shifts and intensity scale."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

_THUMBNAIL_SIDE = 64
_SKETCH_SIDE = 16
_MAX_SHIFT = 6
_CANDIDATES = 8
_FLIPS = [axes for count in range(4) for axes in itertools.combinations(range(3), count)]


@dataclass(frozen=True)
class CommonGrid:
    """A small grid on which scans of any size and spacing are compared, centre on centre."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...]

    @classmethod
    def around(cls, shapes: Sequence[Sequence[int]], spacings: Sequence[Sequence[float]]) -> "CommonGrid":
        """The median field of view, at the median spacing or as much coarser as 64 voxels an axis need."""
        extent = np.median(np.multiply(shapes, spacings), axis=0)
        spacing = np.maximum(np.median(spacings, axis=0), extent / _THUMBNAIL_SIDE)
        return cls(tuple(np.rint(extent / spacing).astype(int).tolist()), tuple(spacing.round(4).tolist()))

    def thumbnail(self, image: Tensor, spacing: Sequence[float]) -> Tensor:
        """An (X, Y, Z) RAS image on this grid, with NaN where it has no voxels."""
        size = [max(round(n * own / new), 1) for n, own, new in zip(image.shape, spacing, self.spacing, strict=True)]
        image = image.float().cpu()[None, None]
        x, y, z = map(min, size, image.shape[2:])
        image = F.adaptive_avg_pool3d(image, (x, y, z))
        image = F.interpolate(image, size, mode="trilinear")[0, 0]
        spare = [wanted - own for wanted, own in zip(self.shape, size, strict=True)]
        return F.pad(image, [side for n in reversed(spare) for side in (n // 2, n - n // 2)], value=math.nan)


def _detail(thumbnail: Tensor) -> Tensor:
    """Band-passed, and 0 outside the scan: without noise, and without the slow shading that all scans share."""
    values, inside = thumbnail.nan_to_num().numpy(), thumbnail.isfinite().float().numpy()
    fine, coarse = (
        ndimage.gaussian_filter(values, sigma) / ndimage.gaussian_filter(inside, sigma).clip(1e-6) for sigma in (0.8, 4)
    )
    return torch.from_numpy((fine - coarse) * inside)


def sketch(thumbnail: Tensor) -> Tensor:
    """A unit vector of at most 16**3 numbers that stands for a thumbnail."""
    return _sketches(_detail(thumbnail), reach=0)[0]


def _sketches(detail: Tensor, reach: int) -> Tensor:
    """(shifts, width): a sketch at every second shift up to ``reach``."""
    shifted = F.pad(detail, [reach] * 6)
    for axis, size in enumerate(detail.shape):
        block = math.ceil(size / _SKETCH_SIDE)
        means = shifted.unfold(axis, block, 1).mean(-1)
        shifted = means.unfold(axis, size - block + 1, 2)[..., ::block]
    return F.normalize(shifted.flatten(3).flatten(0, 2), dim=1)


@dataclass(frozen=True)
class Match:
    """Flipping the scan's ``flips`` axes and moving it by ``shift`` lays it on training scan number ``index``."""

    similarity: float
    index: int
    flips: tuple[int, ...]
    shift: tuple[int, ...]

    def aligned(self, thumbnail: Tensor) -> Tensor:
        sides = [side for shift in reversed(self.shift) for side in (shift, -shift)]
        return F.pad(thumbnail.flip(self.flips), sides, value=math.nan)


class CopyDetector:
    """Correlates fine detail, over all 8 flips and shifts of up to 6 voxels of the common grid.

    Sketches of every training scan pick the candidates, and only those are read again and compared in full.

    Args:
        training: thumbnails on one ``CommonGrid``. It may read them from disk.
    """

    def __init__(self, training: Sequence[Tensor]) -> None:
        self.training = training
        self._sketches = torch.stack([sketch(training[index]) for index in range(len(training))])

    def nearest(self, thumbnail: Tensor) -> Match:
        detail, inside = _detail(thumbnail), thumbnail.isfinite().float()
        rough = torch.stack([(_sketches(detail.flip(axes), _MAX_SHIFT) @ self._sketches.T).amax(0) for axes in _FLIPS])
        best = rough.flatten().topk(_CANDIDATES).indices.tolist()
        matches = [self._compare(detail, inside, *divmod(place, len(self._sketches))) for place in best]
        return max(matches, key=lambda match: match.similarity)

    def _compare(self, detail: Tensor, inside: Tensor, flip: int, index: int) -> Match:
        """The correlation within the overlap, at every shift at once."""
        other, size = self.training[index], [-(-(n + _MAX_SHIFT) // 8) * 8 for n in detail.shape]
        detail, inside, theirs = detail.flip(_FLIPS[flip]), inside.flip(_FLIPS[flip]), _detail(other)
        own = torch.fft.rfftn(torch.stack([detail, detail.square(), inside]), size)
        their = torch.fft.rfftn(torch.stack([theirs, other.isfinite().float(), theirs.square()]), size)
        shifts = torch.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
        product, *energies = torch.fft.irfftn(own.conj() * their, size)[:, shifts][:, :, shifts][:, :, :, shifts]
        # The floor keeps a sliver of overlap from matching by chance.
        a, b = (energy.clamp(min=0.5 * float(energy.max()) + 1e-12) for energy in energies)
        correlation = product / (a * b).sqrt()
        place = torch.unravel_index(correlation.argmax(), correlation.shape)
        return Match(float(correlation.max()), index, _FLIPS[flip], tuple(int(shifts[i]) for i in place))


def copy_threshold(held_out: Iterable[float], false_alarms: float = 0.05) -> float:
    """The lowest similarity that at most ``false_alarms`` of the held-out real scans exceed."""
    ordered = sorted(held_out, reverse=True)
    return ordered[int(false_alarms * len(ordered))]
