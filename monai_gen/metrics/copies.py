"""The search for a scan's nearest training scan, whatever its flips, small shifts and intensity scale."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

_THUMBNAIL_SIDE = 64
_SKETCH_SIDE = 16
_MAX_SHIFT = 6
_CANDIDATES = 8
_PEERS = 12
_SAME = 0.995
# A duplicate lies this far above the median of distinct scans, in their deviations and within these margins.
_DEVIATIONS, _MARGINS, _ENOUGH = 5, (0.25, 0.55), 8
# A slice with less of its stack's strongest detail, such as the crown of a head, matches others by chance.
_LEAST_SLICE_DETAIL = 0.5
# Where a mask explains a whole scan, a copy has this much of the rest. docs/results.md has the measurements.
_BEYOND_A_MASK = 0.85
_MOST_LABELS = 32


@dataclass(frozen=True)
class CommonGrid:
    """A small grid on which scans of any size and spacing are compared, centre on centre.

    With ``spatial_dims=2``, a thumbnail keeps every slice of its stack.
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    spatial_dims: int = 3

    @classmethod
    def around(
        cls, shapes: Sequence[Sequence[int]], spacings: Sequence[Sequence[float]], spatial_dims: int = 3
    ) -> "CommonGrid":
        """The median field of view, at the median spacing or as much coarser as 64 voxels an axis need."""
        extent = np.median(np.multiply(shapes, spacings), axis=0)
        spacing = np.maximum(np.median(spacings, axis=0), extent / _THUMBNAIL_SIDE)
        shape = np.rint(extent / spacing).clip(1).astype(int)
        return cls(tuple(shape.tolist()), tuple(spacing.round(4).tolist()), spatial_dims)

    def thumbnail(self, image: Tensor, spacing: Sequence[float]) -> Tensor:
        """An (X, Y, Z) RAS image on this grid, with NaN where it has no voxels."""
        size = [max(round(n * own / new), 1) for n, own, new in zip(image.shape, spacing, self.spacing, strict=True)]
        shape = list(self.shape)
        if self.spatial_dims == 2:
            size[2] = shape[2] = image.shape[2]
        image = image.float().cpu()[None, None]
        x, y, z = map(min, size, image.shape[2:])
        image = F.adaptive_avg_pool3d(image, (x, y, z))
        image = F.interpolate(image, size, mode="trilinear")[0, 0]
        spare = [wanted - own for wanted, own in zip(shape, size, strict=True)]
        return F.pad(image, [side for n in reversed(spare) for side in (n // 2, n - n // 2)], value=math.nan)

    def label_thumbnails(self, label: Tensor, spacing: Sequence[float]) -> list[Tensor]:
        """For each of a mask's largest labels, the share of each voxel that it fills."""
        counts = torch.bincount(label.flatten().int())
        largest = counts.argsort(descending=True)[:_MOST_LABELS].tolist()
        return [self.thumbnail(label == value, spacing) for value in largest if value and counts[value]]

    def evened(self, thumbnail: Tensor) -> Tensor:
        """With this grid's number of slices, taken evenly from a stack."""
        return thumbnail[..., ((torch.arange(self.shape[2]) + 0.5) * thumbnail.shape[2] / self.shape[2]).long()]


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
    shifted = F.pad(detail, [reach * (size > 1) for size in reversed(detail.shape) for _ in range(2)])
    for axis, size in enumerate(detail.shape):
        block = math.ceil(size / _SKETCH_SIDE)
        means = shifted.unfold(axis, block, 1).mean(-1)
        shifted = means.unfold(axis, size - block + 1, 2)[..., ::block]
    return F.normalize(shifted.flatten(3).flatten(0, 2), dim=1)


@dataclass(frozen=True)
class Match:
    """Flipping the scan's ``flips`` axes and moving it by ``shift`` lays it on training scan number ``index``.

    In 2D, ``slices`` are the two that match: the scan's, and the training scan's.
    """

    similarity: float
    index: int
    flips: tuple[int, ...]
    shift: tuple[int, ...]
    slices: tuple[int, int] | None = None

    def aligned(self, thumbnail: Tensor) -> Tensor:
        sides = [side for shift in reversed(self.shift) for side in (shift, -shift)]
        thumbnail = thumbnail[..., [self.slices[0]]] if self.slices else thumbnail
        return F.pad(thumbnail.flip(self.flips), sides, value=math.nan)

    def matched(self, training: Sequence[Tensor]) -> Tensor:
        """What it lies on."""
        return training[self.index][..., [self.slices[1]]] if self.slices else training[self.index]


@dataclass(frozen=True)
class Threshold:
    """``duplicates`` are the places of the held-out scans that repeat a training scan, and so are not in ``basis``.

    ``basis`` has the similarities that set ``value``: of the others, or if there are none, of training scans. With
    too few scans it is not ``calibrated``, and only a near-duplicate exceeds it.
    """

    value: float
    basis: Sequence[float]
    duplicates: Sequence[int]
    calibrated: bool


class CopyDetector:
    """Correlates fine detail, over all flips and shifts of up to 6 voxels of the common grid.

    Sketches of every training scan pick the candidates, and only those are read again and compared in full.

    Args:
        training: thumbnails on one ``CommonGrid``. It may read them from disk.
        spatial_dims: with 2, each slice is compared with every training slice, and the closest pair counts.
    """

    def __init__(self, training: Sequence[Tensor], *, spatial_dims: int = 3) -> None:
        self.training, self.spatial_dims = training, spatial_dims
        places, sketches = [], []
        for index in range(len(training)):
            for place, part in enumerate(self._parts(training[index])):
                places.append((index, place))
                sketches.append(sketch(part))
        self._places, self._sketches = torch.tensor(places), torch.stack(sketches)

    def _parts(self, thumbnail: Tensor) -> Sequence[Tensor]:
        return thumbnail.split(1, 2) if self.spatial_dims == 2 else [thumbnail]

    def nearest(self, thumbnail: Tensor, *, without: Sequence[int] = ()) -> Match:
        """``without`` has the numbers of training scans to pass over."""
        parts = self._parts(thumbnail)
        details = [_detail(part) for part in parts]
        axes = [axis for axis, size in enumerate(parts[0].shape) if size > 1]
        flips = [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]
        least = _LEAST_SLICE_DETAIL * max(detail.norm() for detail in details)
        views = [(place, flip) for place, detail in enumerate(details) if detail.norm() >= least for flip in flips]
        allowed = ~torch.isin(self._places[:, 0], torch.tensor(without, dtype=torch.int64))
        rough = []
        for view in views:
            scores = (_sketches(details[view[0]].flip(view[1]), _MAX_SHIFT) @ self._sketches.T).amax(0)
            best = scores.masked_fill(~allowed, -2).topk(min(_CANDIDATES, int(allowed.sum())))
            rough += [(float(score), view, self._places[row].tolist()) for score, row in zip(*best, strict=True)]
        matches = []
        for _, (place, flip), (index, theirs) in sorted(rough, reverse=True)[:_CANDIDATES]:
            other, inside = self._parts(self.training[index])[theirs], parts[place].isfinite().float()
            similarity, shift = _correlation(details[place].flip(flip), inside.flip(flip), other)
            matches.append(Match(similarity, index, flip, shift, (place, theirs) if self.spatial_dims == 2 else None))
        return max(matches, key=lambda match: match.similarity)

    @cached_property
    def among_training(self) -> list[float]:
        """For some of the training scans, the similarity of the nearest one that is not the same again."""
        found, count = [], len(self.training)
        for index in np.unique(np.linspace(0, count - 1, _PEERS).astype(int)).tolist():
            thumbnail, same = self.training[index], [index]
            while len(same) < min(count, _CANDIDATES):
                if (match := self.nearest(thumbnail, without=same)).similarity < _SAME:
                    found.append(match.similarity)
                    break
                same.append(match.index)
        return found

    def threshold(self, held_out: Sequence[float], false_alarms: float = 0.05) -> Threshold:
        """``copy_threshold`` of those held-out scans' similarities that are not far above those of distinct scans."""
        limit = duplicate_limit(held_out, self.among_training)
        distinct, peers = ([x for x in values if x <= limit] for values in (held_out, self.among_training))
        duplicates = [place for place, value in enumerate(held_out) if value > limit]
        # A few held-out scans would set it too low by chance, so the training scans then have a say.
        sets = [distinct] if len(distinct) * false_alarms >= 1 else [distinct, peers]
        calibrated = len(distinct) + len(peers) >= _ENOUGH
        value = max(copy_threshold(own, false_alarms) for own in sets if own) if calibrated else limit
        return Threshold(value, distinct or peers, duplicates, calibrated)

    def is_copy(self, thumbnail: Tensor, labels: Sequence[Tensor], match: Match, threshold: float) -> bool:
        """Whether a scan is still too like its match once all that its own mask explains is taken out of both.

        Args:
            labels: ``CommonGrid.label_thumbnails`` of the scan's mask.
        """
        if match.similarity <= threshold or not labels:
            return match.similarity > threshold
        volumes = [match.matched(self.training), *(match.aligned(own) for own in (thumbnail, *labels))]
        outside = ~(volumes[0].isfinite() & volumes[1].isfinite())
        details = torch.stack([_detail(own.masked_fill(outside, math.nan)).flatten() for own in volumes], 1).double()
        pair, shapes = details[:, :2], details[:, 2:]
        rest = pair - shapes @ torch.linalg.pinv(shapes.T @ shapes, hermitian=True, rtol=1e-9) @ (shapes.T @ pair)
        explained = float(1 - rest[:, 0].square().sum() / pair[:, 0].square().sum())
        # Any faithful sample also gets right some of what lies along its labels' edges.
        limit = (1 - explained) * threshold + explained * _BEYOND_A_MASK
        return float(F.cosine_similarity(rest[:, 0], rest[:, 1], dim=0)) > limit


def _correlation(detail: Tensor, inside: Tensor, other: Tensor) -> tuple[float, tuple[int, ...]]:
    """The highest correlation within the overlap with a thumbnail, and its shift, from every shift at once."""
    size = [-(-(n + _MAX_SHIFT) // 8) * 8 if n > 1 else 1 for n in detail.shape]
    theirs = _detail(other)
    own = torch.fft.rfftn(torch.stack([detail, detail.square(), inside]), size)
    their = torch.fft.rfftn(torch.stack([theirs, other.isfinite().float(), theirs.square()]), size)
    x, y, z = shifts = [torch.arange(-_MAX_SHIFT, _MAX_SHIFT + 1) if n > 1 else torch.tensor([0]) for n in size]
    product, *energies = torch.fft.irfftn(own.conj() * their, size)[:, x][:, :, y][:, :, :, z]
    # The floor keeps a sliver of overlap from matching by chance.
    a, b = (energy.clamp(min=0.5 * float(energy.max()) + 1e-12) for energy in energies)
    correlation = product / (a * b).sqrt()
    place = torch.unravel_index(correlation.argmax(), correlation.shape)
    return float(correlation.max()), tuple(int(axis[i]) for axis, i in zip(shifts, place, strict=True))


def duplicate_limit(*sets: Sequence[float]) -> float:
    """The similarity above which a scan repeats its nearest, from sets of mostly distinct scans' similarities.

    Either set may be spoilt, by duplicates or by several scans of each patient. That only raises a set's limit, so the
    lowest counts. It is placed by a set's lower half, on Fisher's scale, where the spread varies little.
    """
    limits = [_SAME]
    for values in filter(len, sets):
        low, middle = np.percentile(np.arctanh(np.clip(values, -_SAME, _SAME)), (16, 50))
        margin = np.clip(_DEVIATIONS * (middle - low), *_MARGINS) if len(values) >= _ENOUGH else _MARGINS[1]
        limits.append(float(np.tanh(middle + margin)))
    return min(limits)


def copy_threshold(held_out: Iterable[float], false_alarms: float = 0.05) -> float:
    """The lowest similarity that at most ``false_alarms`` of the held-out real scans exceed."""
    ordered = sorted(held_out, reverse=True)
    return ordered[int(false_alarms * len(ordered))]
