"""A lesion's outline: the part of its host that is nearest a point, drawn towards the host's borders and made uneven.

Each ``measure`` function finds the values with which its ``draw`` function would come closest to a real lesion.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special
from scipy.spatial.transform import Rotation

from monai_gen.data.labels.lesions import Box
from monai_gen.data.training.hidden_regions import grown
from monai_gen.lesions.fields import box_around, distance_to, log_odds, smooth_noise, some_rows, widened
from monai_gen.lesions.hosts import Host, Site
from monai_gen.lesions.profile import Layer, Shape

TOUCHING = np.ones((3, 3, 3), bool)
SMALLEST_VOXELS = 4
# The healthy voxels that a lesion's box has around it.
SURROUNDINGS = 7
# The deviation of the noise that a logistic regression takes its errors for.
_LOGISTIC_NOISE = 1.7
_LARGEST_SHARE = 0.6
_OBLONG = 0.2


class Outline(NamedTuple):
    stretch: float
    roughness: float
    pulls: np.ndarray


def _metric(site: Site, stretch: float) -> np.ndarray:
    return site.spacing / np.exp(stretch * (np.arange(3) == site.stack_axis))


def measure_outline(site: Site, lesion: np.ndarray, host: np.ndarray, closeness: np.ndarray) -> Outline:
    points = np.argwhere(lesion)
    moments = np.cov((points * site.spacing).T, bias=True) + np.diag(site.spacing**2 / 12)
    axis = site.stack_axis
    within = np.linalg.eigvalsh(np.delete(np.delete(moments, axis, 0), axis, 1))[-1]
    stretch = float(np.log(moments[axis, axis] / within) / 2) if site.label.shape[axis] > 1 else 0.0
    metric, candidates = _metric(site, stretch), np.argwhere(host)
    middle = points[np.linalg.norm((points - points.mean(0)) * metric, axis=1).argmin()]
    distances, inside = np.linalg.norm((candidates - middle) * metric, axis=1), lesion[host]
    distances /= np.sqrt(np.square(distances[inside]).mean()) + 1e-6
    rows = np.column_stack([distances, closeness[:, host].T])
    weights, _ = log_odds(some_rows(rows[inside]), some_rows(rows[~inside & (distances < 2.5)]), ridge=2e-4)
    sharpness = max(-weights[0], 3)
    return Outline(stretch, _LOGISTIC_NOISE / sharpness, weights[1:] / sharpness)


def _uneven(shape: Sequence[int], radius: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Noise with lobes and finer bays, for a region of this ``radius`` in voxels."""
    return sum(share * smooth_noise(shape, width * radius + 0.5, rng) for share, width in ((0.9, 0.35), (0.4, 0.1)))  # type: ignore[return-value]


def _best(score: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    values = score[among]
    return among & (score >= np.partition(values, -min(count, len(values)))[-min(count, len(values))])


def draw_outline(
    shape: Shape, host: Host, middle: np.ndarray, volume: float, rng: np.random.Generator
) -> tuple[Box, np.ndarray] | None:
    """A box of the scan, and in it one lesion of about this volume that touches no other. None if there is no room."""
    site = host.site
    voxels = min(volume / site.spacing.prod(), _LARGEST_SHARE * len(host.points) * host.steps.prod())
    voxels = max(round(voxels), SMALLEST_VOXELS)
    metric = _metric(site, shape.stretch.draw(rng))
    # In a thin host, a lesion must reach further to have its volume.
    nearest = min(voxels // host.steps.prod(), len(host.points) - 1)
    radius = np.partition(np.linalg.norm((host.points - middle) * metric, axis=1), nearest)[nearest]
    radius = max(
        radius, (voxels * metric.prod() / 4.2) ** (1 / 3) if site.label.shape[site.stack_axis] > 1 else 0, 1e-3
    )
    box = widened(
        tuple(map(slice, middle, middle + 1)),
        np.ceil(1.6 * radius / metric).astype(int) + site.reach(SURROUNDINGS),
        site.label.shape,
    )
    inside, closeness = host.within(box)
    free = inside & ~grown(np.isin(site.label[box], site.lesions), 1)
    if free.sum() < SMALLEST_VOXELS:
        return None
    corner = np.array([axis.start for axis in box])
    oblong = Rotation.from_quat(rng.normal(size=4)).as_matrix() * np.exp(rng.normal(0, _OBLONG, 3))
    pulls = np.array([border.pull.draw(rng) for border in shape.borders.values()])
    score = max(shape.roughness.draw(rng), 0.05) * _uneven(free.shape, radius / metric, rng)
    distances = np.linalg.norm(((np.argwhere(free) + corner - middle) * metric) @ oblong, axis=1)
    score[free] += pulls @ closeness[:, free] - distances / (0.75 * radius)
    pieces, _ = ndimage.label(_best(score, free, voxels), TOUCHING)
    lesion = pieces == np.bincount(pieces.ravel())[1:].argmax() + 1
    if lesion.sum() < SMALLEST_VOXELS:
        return None
    tight = box_around(lesion, site.reach(SURROUNDINGS))
    return tuple(slice(n + own.start, n + own.stop) for n, own in zip(corner, tight, strict=True)), lesion[tight]


def depth_in(site: Site, region: np.ndarray) -> np.ndarray:
    """From 0 outside it to 1 in its middle."""
    depth = distance_to(~region, site.pitch).clip(max=max(region.shape))
    return depth / depth.max()


def nesting_features(site: Site, region: np.ndarray, closeness: np.ndarray) -> np.ndarray:
    """For each voxel of a region, what decides whether the next label lies there."""
    return np.column_stack([depth_in(site, region)[region], closeness[:, region].T])


def draw_layers(
    site: Site, layers: Sequence[Layer], lesion: np.ndarray, closeness: np.ndarray, rng: np.random.Generator
) -> dict[int, np.ndarray]:
    """The regions of those nested labels that this lesion has. Each includes the ones after it."""
    regions, region = {}, lesion
    for layer in layers:
        count = round(special.expit(layer.share.draw(rng)) * region.sum())
        if rng.random() < layer.chance and 1 < count < region.sum():
            radius = np.sqrt(np.argwhere(region).var(0) @ site.spacing**2) / site.spacing
            score = _LOGISTIC_NOISE * _uneven(region.shape, radius, rng)
            score[region] += nesting_features(site, region, closeness) @ layer.weights
            regions[layer.label] = region = _best(score, region, count)
    return regions
