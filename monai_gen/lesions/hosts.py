"""Where lesions lie: in a label, or in a tissue that its intensities give away."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, special

from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.labels.body import BODY_HU, body_mask
from monai_gen.data.labels.lesions import Box
from monai_gen.data.tissue import bright_tissue
from monai_gen.data.training.hidden_regions import grown
from monai_gen.data.volume import Volume
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from monai_gen.lesions.fields import blurred, box_around, distance_to, enlarged, local_mean, log_odds, some_rows
from monai_gen.lesions.profile import Tissue
from monai_gen.utils.modalities import is_ct

# Whole hosts are looked at on a grid of about this many voxels, whatever the scan's size.
_COARSE_VOXELS = 600_000
_SOFT_TISSUE_HU = 200
# The share of the tissue around real lesions that is not taken for their host, since some is bone or fluid.
_UNLIKE_HOST = 0.25
_LEAST_HOST = 0.1


def tissue_of(scan: Volume, ct_channels: Sequence[bool]) -> np.ndarray:
    """From a scan in its own units. A CT shows it best, and its table is none."""
    for values in scan.array[np.array(ct_channels)]:
        body = body_mask(Volume(values[None], scan.affine))
        return (values > BODY_HU) & (body if body.any() else True)
    return bright_tissue(scan.array[0])


@dataclass(frozen=True)
class Site:
    """A (C, X, Y, Z) scan in RAS and in its own units, with its (X, Y, Z) label map and the ids of all ``lesions``."""

    image: np.ndarray
    label: np.ndarray
    spacing: np.ndarray
    is_ct: Sequence[bool]
    lesions: Sequence[int]
    spatial_dims: int = 3

    @classmethod
    def of(cls, case: Case, scan: Volume, rule: IntensityRule, lesions: Sequence[int], spatial_dims: int) -> "Site":
        """``scan`` is what the case's ``read_image`` gives."""
        label, channels = case.read_label(scan.shape, scan.affine), len(scan.array)
        kinds = [is_ct(channel.modality) for channel in rule.channels_of(case.modality or "unknown", channels)]
        array = np.zeros(scan.shape, np.uint8) if label is None else label.array[0]
        return cls(scan.array, array, np.array(scan.spacing, float), kinds, list(lesions), spatial_dims)

    @cached_property
    def stack_axis(self) -> int:
        return WorkingGrid(spatial_dims=2).axes(self.label.shape, self.spacing.tolist())[2]

    @cached_property
    def pitch(self) -> np.ndarray:
        """Each side of a voxel over the shortest one. In 2D, slices are too far apart to reach each other."""
        is_apart = (np.arange(3) == self.stack_axis) & (self.spatial_dims == 2 or 1 in self.label.shape)
        return np.where(is_apart, 100, self.spacing / self.voxel_mm)

    @cached_property
    def voxel_mm(self) -> float:
        return float(np.delete(self.spacing, self.stack_axis).min())

    def reach(self, voxels: float) -> np.ndarray:
        """The whole voxels along each axis that lie within this many of the shortest side."""
        return (voxels / self.pitch + 0.3).astype(int)

    def coarse_mm(self, shape: Sequence[int]) -> float:
        """The side of a voxel at which a part of this size is small enough to look at whole."""
        side = self.voxel_mm
        while np.prod(shape / self.steps(side)) > _COARSE_VOXELS:
            side += self.voxel_mm
        return side

    def steps(self, side_mm: float) -> np.ndarray:
        return np.maximum(np.rint(side_mm / self.spacing), 1).astype(int)


def _body(tissue: np.ndarray, stack_axis: int) -> np.ndarray:
    """The tissue with its clefts closed and its hollows filled, in each slice. It ends where the slice does."""
    within = (np.arange(3) != stack_axis).astype(int)
    outside = ~ndimage.minimum_filter(grown(tissue, 2 * within), 4 * within + 1, mode="constant")
    steps = ndimage.generate_binary_structure(3, 1) & np.moveaxis(np.arange(3)[:, None, None] == 1, 0, stack_axis)
    body = ndimage.binary_fill_holes(~outside, steps)
    return body if body.any() else tissue


def _tissue_features(site: Site, scale_mm: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On a coarse grid: the features of each voxel along the last axis, where the body is, and where its lesions are.

    They are the depth under the skin, and each channel's level at two scales and its unevenness, with their squares.
    """
    steps = site.steps(scale_mm)
    coarse, spacing = tuple(slice(None, None, step) for step in steps), site.spacing * steps
    image, lesions = site.image[:, *coarse].astype(np.float32), np.isin(site.label[coarse], site.lesions)
    tissue = tissue_of(Volume(image, np.diag([*spacing, 1])), site.is_ct) | lesions
    if not tissue.any():
        raise UserError("No tissue was found. Name the labels for a lesion with host_labels.")
    body, widths = _body(tissue, site.stack_axis), scale_mm / site.voxel_mm / site.pitch / steps
    # A lesion and its rim say nothing of the tissue that it grew in.
    known = ~grown(lesions, (widths > 0.5).astype(int))
    features = [np.sqrt(distance_to(~body, spacing).clip(max=20 * scale_mm) / scale_mm) / 2 - 1]
    for values, is_in_hu in zip(image, site.is_ct, strict=True):
        low, middle, high = np.percentile(some_rows(values[tissue]), (25, 50, 75))
        scaled = values / _SOFT_TISSUE_HU if is_in_hu else (values - middle) / (max(abs(middle), high - low) or 1)
        scaled = 2 * scaled.clip(-1, 1).astype(np.float32)
        fine, wide = (local_mean(scaled, known, factor * widths, 0) for factor in (0.8, 2.5))
        features += [fine, wide, 2 * np.sqrt(local_mean((scaled - fine) ** 2, known, 2 * widths, 0))]
    return np.stack([*features, *map(np.square, features)], -1), body, lesions


def tissue_examples(site: Site, labels: Sequence[int], scale_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """The features of voxels around the lesions with these labels, and of any in the body."""
    features, body, lesions = _tissue_features(site, scale_mm)
    steps = site.steps(scale_mm)
    coarse, one = tuple(slice(None, None, step) for step in steps), site.reach(scale_mm / site.voxel_mm)
    near, far = (grown(np.isin(site.label, labels), voxels * one)[coarse] for voxels in (1, 2))
    return some_rows(features[far & ~near & body], 1000), some_rows(features[body & ~lesions], 2000)


def _plainer_half(rows: np.ndarray) -> np.ndarray:
    """Those of the usual level and an even texture. The others lie at an edge, such as that of a ventricle."""
    if len(rows) < 2:
        return rows
    fine, unevenness = (rows[:, first : rows.shape[1] // 2 : 3] for first in (1, 3))
    oddness = (abs(fine - np.median(fine, 0)) + unevenness).sum(1)
    return rows[oddness <= np.median(oddness)]


def fit_tissue(examples: Sequence[tuple[np.ndarray, np.ndarray]], scale_mm: float) -> Tissue:
    around, anywhere = map(np.concatenate, zip(*examples, strict=True))
    spread = anywhere.std(0) + 0.05 if len(anywhere) else 1
    weights = log_odds(_plainer_half(around) / spread, anywhere / spread)[0] / spread
    offset = -np.quantile(around @ weights, _UNLIKE_HOST) if len(around) else 1
    return Tissue(scale_mm=scale_mm, weights=weights.round(4).tolist(), offset=round(float(offset), 4))


class Host:
    """An organ or tissue of one scan, with its lesions. It is kept on a coarse grid, and read in boxes of the scan's.

    Args:
        labels: those of the host. Without any, it is the unlabelled voxels that are like ``tissue``.
        own: the lesion labels that count as a part of it.
        borders: the neighbouring labels to measure the closeness of.
    """

    def __init__(
        self, site: Site, labels: Sequence[int], own: Sequence[int], tissue: Tissue, borders: Sequence[int]
    ) -> None:
        self.site, self.labels, self.own = site, list(labels), list(own)
        if labels:
            whole = box_around(np.isin(site.label, [*labels, *own]), 2)
            self.steps = site.steps(site.coarse_mm([axis.stop - axis.start for axis in whole]))
        else:
            whole, self.steps = tuple(slice(0, size) for size in site.label.shape), site.steps(tissue.scale_mm)
        self.corner = np.array([axis.start for axis in whole])
        coarse = tuple(slice(axis.start, axis.stop, step) for axis, step in zip(whole, self.steps, strict=True))
        label, spacing = site.label[coarse], site.spacing * self.steps
        self._likeness = None if labels else self._likeness_to(tissue)
        self.mask = self._inside(label, self._likeness)
        healthy = self.mask & ~np.isin(label, site.lesions)
        if not healthy.any():
            raise UserError("No healthy tissue was found. Name the labels for a lesion with host_labels.")
        self.volume = float(self.mask.sum() * spacing.prod())
        self.points = np.argwhere(healthy) * self.steps + self.corner
        # Distances are relative to the host's own thickness, so that they carry over to a thinner or thicker one.
        depth = min(float(distance_to(~self.mask, spacing)[self.mask].mean()), 100 * site.voxel_mm)
        distances = [distance_to((label == border) & ~self.mask, spacing) for border in borders]
        self._closeness = np.exp(-np.array(distances, np.float32).reshape(-1, *label.shape) / depth)
        self._healthy, self._ill = healthy, np.isin(label, own)
        organs = np.isin(label, [border for border in borders if border])
        self.unit = self._unit(site.image[:, *coarse], healthy, healthy | organs)

    def _likeness_to(self, tissue: Tissue) -> np.ndarray:
        features, body, _ = _tissue_features(self.site, tissue.scale_mm)
        score = features @ np.array(tissue.weights, np.float32) + tissue.offset
        score = blurred(score.clip(-4, None), tissue.scale_mm / self.site.voxel_mm / self.site.pitch / self.steps)
        # A scan that has little of the tissue offers what comes nearest to it.
        return np.where(body, score - min(np.quantile(score[body], 1 - _LEAST_HOST) - 1e-3, 0), -4).astype(np.float32)

    def _inside(self, label: np.ndarray, likeness: np.ndarray | None) -> np.ndarray:
        inside = np.isin(label, [*self.labels, *self.own])
        return inside if likeness is None else inside | ((likeness > 0) & (label == 0))

    def _unit(self, image: np.ndarray, healthy: np.ndarray, with_neighbours: np.ndarray) -> np.ndarray:
        """What a contrast of 1 is in each channel: 1 HU in CT, and else a mean of the host's level and its spread.

        That spread includes the labelled neighbours, so a lesion is fainter in a scan that shows those faintly too.
        """
        spread = some_rows(image[:, with_neighbours].T).std(0)
        level = np.maximum(abs(np.median(some_rows(image[:, healthy].T), axis=0)), 2 * spread)
        return np.where(self.site.is_ct, 1, np.sqrt(level * np.maximum(spread, 0.02 * level)) + 1e-12)

    def within(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """On the scan's grid: the host's mask, and how close each voxel is to each border, from 0 to 1."""
        label = self.site.label[box]
        where = self.steps, [axis.start for axis in box] - self.corner, label.shape
        closeness = np.array([enlarged(own, *where) for own in self._closeness]).reshape(-1, *label.shape)
        return self._inside(label, None if self._likeness is None else enlarged(self._likeness, *where)), closeness

    def attraction_examples(self) -> tuple[np.ndarray, np.ndarray]:
        """The closeness to the borders of its lesions' voxels, and of any of its own."""
        return some_rows(self._closeness[:, self._ill].T, 500), some_rows(self._closeness[:, self.mask].T, 1000)

    def chances(self, attraction: Sequence[float]) -> np.ndarray:
        """How likely a lesion is to begin at each of ``points``."""
        chances = special.softmax(np.array(attraction) @ self._closeness[:, self._healthy])
        if self._likeness is not None:
            chances *= np.minimum(self._likeness[self._healthy], 3) ** 2 + 1e-6
        return chances / chances.sum()
