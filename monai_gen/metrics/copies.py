"""The search for a scan's nearest training scan, whatever its flips, small shifts and intensity scale."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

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


@cache
def _blur(size: int, sigma: float) -> Tensor:
    """SciPy's Gaussian filter as a matrix. On so short an axis, a product is several times as fast."""
    return torch.from_numpy(ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), sigma))


def _blurred(volumes: Tensor, sigma: float) -> Tensor:
    for size in volumes.shape[1:]:  # Each product moves its axis to the end.
        volumes = volumes.movedim(1, -1) @ _blur(size, sigma)
    return volumes


def _detail(thumbnail: Tensor) -> Tensor:
    """Band-passed, and 0 outside the scan: without noise, and without the slow shading that all scans share."""
    both = torch.stack([thumbnail.nan_to_num(), thumbnail.isfinite()]).float()
    fine, coarse = (values / share.clamp(1e-6) for values, share in (_blurred(both, sigma) for sigma in (0.8, 4)))
    return (fine - coarse) * both[1]


def sketch(thumbnail: Tensor) -> Tensor:
    """A unit vector of at most 16**3 numbers that stands for a thumbnail."""
    return F.normalize(next(_sketches(_detail(thumbnail), 0, [()])), dim=1)[0]


def _sketches(detail: Tensor, reach: int, flips: Iterable[Sequence[int]]) -> Iterator[Tensor]:
    """For each set of axes to flip, (shifts, width): the means of blocks at every second shift up to ``reach``."""
    means = F.pad(detail, [reach * (size > 1) for size in reversed(detail.shape) for _ in range(2)])
    blocks = [math.ceil(size / _SKETCH_SIDE) for size in detail.shape]
    for axis, block in enumerate(blocks):
        means = means.unfold(axis, block, 1).mean(-1)
    for flip in flips:
        shifted = means.flip(list(flip))
        for axis, (size, block) in enumerate(zip(detail.shape, blocks, strict=True)):
            shifted = shifted.unfold(axis, size - block + 1, 2)[..., ::block]
        yield shifted.flatten(3).flatten(0, 2)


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
        allowed = ~torch.isin(self._places[:, 0], torch.tensor(without, dtype=torch.int64))
        rough: list[tuple] = []
        for place in (place for place, detail in enumerate(details) if detail.norm() >= least):
            for flip, own in zip(flips, _sketches(details[place], _MAX_SHIFT, flips), strict=True):
                scores = (own @ self._sketches.T / own.norm(dim=1, keepdim=True).clamp(1e-12)).amax(0)
                best = scores.masked_fill(~allowed, -2).topk(min(_CANDIDATES, int(allowed.sum())))
                rough += zip(best.values.tolist(), itertools.repeat((place, flip)), self._places[best.indices].tolist())

        # Candidates often share their flip or their training scan.
        @cache
        def own_spectra(place: int, flip: tuple[int, ...]) -> Tensor:
            return _spectra(details[place].flip(flip), parts[place].flip(flip)).conj_physical()

        @cache
        def their_spectra(index: int, place: int) -> Tensor:
            other = self._parts(self.training[index])[place]
            return _spectra(_detail(other), other)[[0, 2, 1]]

        matches = []
        for _, (place, flip), (index, theirs) in sorted(rough, reverse=True)[:_CANDIDATES]:
            similarity, shift = _correlation(own_spectra(place, flip) * their_spectra(index, theirs))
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


def _spectra(detail: Tensor, thumbnail: Tensor) -> Tensor:
    """Of the detail, its square and the scan's extent, with room for every shift. Z is the axis that is halved."""
    size = [-(-(n + _MAX_SHIFT) // 8) * 8 if n > 1 else 1 for n in detail.shape]
    return torch.fft.rfftn(torch.stack([detail, detail.square(), thumbnail.isfinite().float()]), size)


def _correlation(spectra: Tensor) -> tuple[float, tuple[int, ...]]:
    """The highest correlation within two thumbnails' overlap, and its shift, from the products of their spectra."""
    size = [*spectra.shape[1:3], max(2 * spectra.shape[3] - 2, 1)]
    x, y, z = shifts = [torch.arange(-_MAX_SHIFT, _MAX_SHIFT + 1) if n > 1 else torch.tensor([0]) for n in size]
    # An axis at a time, so that only the few shifts are carried on.
    near = torch.fft.ifft(torch.fft.ifft(spectra, dim=1)[:, x], dim=2)[:, :, y]
    product, *energies = torch.fft.irfft(near, size[2])[..., z]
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
