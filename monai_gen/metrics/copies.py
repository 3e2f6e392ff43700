"""The search for the training scan that a scan copies, whole or in part, however it was moved."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from monai_gen.metrics import registration
from monai_gen.metrics.blocks import BlockIndex, Source
from monai_gen.metrics.registration import along_axes, band, blurred, moved, relief, values_at

# Strong noise drowns the fine detail and leaves the coarse. Distinct scans share more of that, so it has less weight.
_FINE, _COARSE = (0.6, 1.1), (1.0, 2.2)
_WEIGHTS = {_FINE: 1.0, _COARSE: 0.63}
_COMPARED, _POINTS = 2, 2000
# A part needs this share of its training scan. Its Fisher's z is multiplied by this power of its share.
_LEAST_PART, _DISCOUNT = 0.04, 0.18
_PEERS, _MOST_REPEATS = 12, 8
# A few dozen held-out scans place a percentile only roughly, so the threshold is this much higher on Fisher's scale.
_SAFETY = 0.05
_SAME = 0.995
# A duplicate lies this far above the median of distinct scans, in their deviations and within these margins.
_DEVIATIONS, _MARGINS, _ENOUGH = 5, (0.25, 0.55), 8
# A slice with less of its stack's strongest detail, such as the crown of a head, matches others by chance.
_LEAST_SLICE_DETAIL = 0.5
# Where a mask explains a whole scan, a copy has this much of the rest. docs/results.md has the measurements.
_BEYOND_A_MASK = 0.85


@dataclass(frozen=True)
class Match:
    """A scan, laid on the training scan of ``source``.

    ``pair`` has the two on that scan's voxels. ``weights`` are 0 outside the part that matches best, which is ``share``
    of the training scan. The detail that was compared lies between the blurs of ``sigmas``.
    """

    similarity: float
    source: Source
    share: float
    pair: Tensor
    weights: Tensor
    sigmas: tuple[float, float]

    @property
    def slices(self) -> tuple[int, int]:
        """In 2D, the two that match: the scan's, and the training scan's."""
        return round(float(self.source.pose[2, 3])), self.source.slice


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
    """Finds copies that were turned, scaled, shifted, mirrored, noised or cropped, and copied parts.

    An index of blocks proposes training scans with their poses, and only the likeliest are read again. The similarity
    is the correlation of fine detail in the box where it is highest, after a discount for being only a part.

    Args:
        training: thumbnails at one ``Resolution``. It may read them from disk.
        spatial_dims: with 2, slices are compared, and the closest pair counts.
        of_masks: whether the thumbnails are of masks. In an image, the outline against the air does not count.
    """

    def __init__(self, training: Sequence[Tensor], *, spatial_dims: int = 3, of_masks: bool = False) -> None:
        self.training, self.dims, self.of_masks = training, spatial_dims, of_masks
        self._index = BlockIndex((training[number] for number in range(len(training))), spatial_dims)

    def matches(self, thumbnail: Tensor, *, without: Sequence[int] = ()) -> list[Match]:
        """The nearest training scans, the nearest first. ``without`` has the numbers of those to pass over."""
        detail = (thumbnail - blurred(thumbnail, 4, 2)).square().sum((0, 1)).sqrt()
        slices = (detail >= _LEAST_SLICE_DETAIL * detail.max()).nonzero()[:, 0].tolist()
        likeliest: dict[tuple[int, int], Source] = {}
        for source in self._index.sources(thumbnail, slices, without):
            likeliest.setdefault((source.scan, source.slice), source)
        own, found = self._with_tissue(thumbnail), []
        field = registration.with_slopes(relief(thumbnail, _FINE, self.dims), self.dims)
        for source in list(likeliest.values())[:_COMPARED]:
            other = self._with_tissue(self.training[source.scan])
            other = other[..., source.slice, None] if self.dims == 2 else other
            found.append((self._compared(own, other, source), other))
        rough, other = max(found, key=lambda pair: pair[0].similarity)
        source = self._refitted(field, rough)
        refined = [self._compared(own, other, source, sigmas) for sigmas in ([_FINE] if self.of_masks else _WEIGHTS)]
        return sorted([*refined, *(match for match, _ in found)], key=lambda match: -match.similarity)

    def _with_tissue(self, thumbnail: Tensor) -> Tensor:
        """A thumbnail, and 1 for each voxel that counts. Those in and beside the air do not, unless little is left."""
        tissue = torch.ones_like(thumbnail)
        if not self.of_masks:
            smooth = blurred(thumbnail, 0.8, self.dims)
            low, high = np.percentile(smooth.flatten()[::7].numpy(), (0.5, 99.5))
            air = blurred((smooth < low + 0.06 * (high - low)).float(), 1.5, self.dims) > 0.4
            inner = (blurred(air.float(), 1.5, self.dims) < 0.03).float()
            tissue = inner if inner.mean() > 0.03 else tissue
        return torch.stack([thumbnail, tissue])

    def _refitted(self, field: Tensor, match: Match) -> Source:
        """With its pose fitted to the fine detail of the part that matches."""
        wanted = relief(match.pair[1], _FINE, self.dims)
        places = ((match.weights > 0) & (wanted.abs() > 0.1)).nonzero()
        if len(places) < 50:
            return match.source
        places = places[torch.linspace(0, len(places) - 1, min(len(places), _POINTS)).long()]
        centre, pose = places.float().mean(0), match.source.pose.clone()
        pose[:, 3] += pose[:, :3] @ centre
        points, wanted = (places - centre)[None, None], wanted[places.unbind(1)][None, None]
        pose = registration.registered(field, points, wanted, pose[None], 6)[0][0]
        pose[:, 3] -= pose[:, :3] @ centre
        return Source(match.source.scan, match.source.slice, pose)

    def _compared(self, own: Tensor, other: Tensor, source: Source, sigmas: tuple[float, float] = _FINE) -> Match:
        """``own`` and ``other`` are the scan and the training scan, each with its tissue."""
        aligned, inside = values_at(own, moved(registration.voxels(other.shape[1:]), source.pose))
        pair, shared = torch.stack([aligned[0] * inside, other[0]]), inside & (aligned[1] * other[1] > 0.5)
        details = band(pair, shared, sigmas, self.dims)
        details /= details.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(1e-5)
        # Evening out the contrast keeps a few strong edges from deciding.
        energy = blurred(details.square().sum(0), 2, self.dims)
        weights = shared / (energy + 0.3 * energy.sum() / shared.sum().clamp(1) + 1e-6)
        # An image is measured by its tissue, and a mask by its borders.
        content = band(other[:1], other[1] > 0, _FINE, self.dims)[0].square() if self.of_masks else other[1]
        terms = torch.stack([details.prod(0) * weights, *(details.square() * weights), content * shared])
        intervals = [_intervals(size) for size in shared.shape]
        product, first, second, amount = along_axes(terms, intervals)
        share = (amount / content.sum().clamp(1e-6)).clamp(max=1)
        scores = _discounted(product / (first * second).sqrt().clamp(1), share, sigmas) * (share >= _LEAST_PART)
        best = torch.unravel_index(scores.argmax(), scores.shape)
        x, y, z = (axis[:, n] for axis, n in zip(intervals, best, strict=True))
        weights *= x[:, None, None] * y[:, None] * z
        return Match(float(scores[best]), source, float(share[best]), pair, weights, sigmas)

    @cached_property
    def among_training(self) -> list[float]:
        """For some of the training scans, the similarity of the nearest one that is not the same again."""
        found, count = [], len(self.training)
        for index in np.unique(np.linspace(0, count - 1, _PEERS).astype(int)).tolist():
            thumbnail, same = self.training[index], [index]
            while len(same) < min(count, _MOST_REPEATS):
                if (match := self.matches(thumbnail, without=same)[0]).similarity < _SAME:
                    found.append(match.similarity)
                    break
                same.append(match.source.scan)
        return found

    def threshold(self, held_out: Sequence[float], false_alarms: float = 0.05) -> Threshold:
        """A little over ``copy_threshold`` of the held-out scans' similarities, less those of duplicates."""
        limit = duplicate_limit(held_out, self.among_training)
        distinct, peers = ([x for x in values if x <= limit] for values in (held_out, self.among_training))
        duplicates = [place for place, value in enumerate(held_out) if value > limit]
        # A few held-out scans would set it too low by chance, so the training scans then have a say.
        sets = [distinct] if len(distinct) * false_alarms >= 1 else [distinct, peers]
        calibrated = len(distinct) + len(peers) >= _ENOUGH
        value = limit
        if calibrated:
            value = math.tanh(math.atanh(max(copy_threshold(own, false_alarms) for own in sets if own)) + _SAFETY)
        return Threshold(value, distinct or peers, duplicates, calibrated)

    def is_copy(self, match: Match, labels: Sequence[Tensor], threshold: float) -> bool:
        """Whether a scan is still too like its match once all that its own mask explains is taken out of both.

        Args:
            labels: ``Resolution.label_thumbnails`` of the scan's mask.
        """
        if match.similarity <= threshold or not labels:
            return match.similarity > threshold
        inside, places = match.weights > 0, moved(registration.voxels(match.weights.shape), match.source.pose)
        shapes = values_at(torch.stack(list(labels)), places)[0]
        # With a blurred twin of each label, edges of any sharpness are explained.
        volumes = torch.cat([match.pair, shapes, blurred(shapes, 1, self.dims)])
        details = (band(volumes, inside, match.sigmas, self.dims) * match.weights.sqrt())[:, inside].T.double()
        pair, shapes = details[:, :2], details[:, 2:]
        rest = pair - shapes @ torch.linalg.pinv(shapes.T @ shapes, hermitian=True, rtol=1e-9) @ (shapes.T @ pair)
        explained = float(1 - rest[:, 1].square().sum() / pair[:, 1].square().sum())
        # Any faithful sample also gets right some of what lies along its labels' edges.
        limit = (1 - explained) * threshold + explained * _BEYOND_A_MASK
        return float(_discounted(F.cosine_similarity(rest[:, 0], rest[:, 1], dim=0), match.share, match.sigmas)) > limit


def _intervals(size: int) -> Tensor:
    """(size, intervals): 1 within each stretch of an axis that is two or more of its sixths."""
    sixth = (torch.arange(size)[:, None] + 0.5) * 6 / size
    starts, ends = torch.tensor([(a, b) for a, b in itertools.combinations(range(7), 2) if b - a > 1]).T
    return ((sixth >= starts) & (sixth < ends)).float()


def _discounted(correlation: Tensor, share: Tensor | float, sigmas: tuple[float, float]) -> Tensor:
    """The smaller a part is, the better it matches by chance."""
    return (correlation.clamp(-0.999, 0.999).atanh() * share**_DISCOUNT * _WEIGHTS[sigmas]).tanh()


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
