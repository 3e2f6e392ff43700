"""Datasets of training patches. An item is a pure function of (seed, epoch, case)."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gen.data.cases import Case
from monai_gen.data.labels.landmarks import landmarks_of
from monai_gen.data.slices import Factor, along_axes, latent_positions, slice_places
from monai_gen.data.training.buckets import bucketed
from monai_gen.data.training.cache import LatentCache, ScanCache
from monai_gen.data.training.covariates import rare_class_repeats
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.patch_drawing import Item, SeededPatches, Transform, patch_start
from monai_gen.data.volume import pad_to, round_up
from monai_gen.errors import UserError, collected, raise_problems
from monai_gen.utils.seeding import numpy_generator

_TISSUE_LEVEL = 0.05
_TISSUE_SHARE = 0.25
_PATCH_TRIES = 10


@dataclass(frozen=True)
class Patch:
    """Where a training patch lies in its case, in image voxels, and its own random numbers. In 2D it is one thick."""

    case: Case
    start: Sequence[int]
    size: tuple[int, ...]
    rng: np.random.Generator

    def of(self, cache: ScanCache, key: str) -> Tensor:
        cache.prepare(self.case)
        return pad_to(cache.read(self.case, key, self.start, self.size), self.size)


def fitted_patch_size(data: TrainingData, size: Sequence[int], multiple: Factor) -> tuple[int, ...]:
    """One size for every case makes an item independent of its batch. It need not exceed most scans."""
    dims = data.spatial_dims
    if len(size) < dims:
        raise UserError(f"A patch size is {list(size)}. Give one value or three, or set --spatial_dims 2.")
    typical = np.maximum(np.median(data.shapes[:, :dims], axis=0).astype(int) // multiple * multiple, multiple)
    return (*np.minimum(round_up(size[:dims], multiple), typical).tolist(), 1)[:3]


class _Patches(SeededPatches):
    """Patches of a training set's cases. ``valid`` is 1 outside the padding.

    In 2D an item is one random slice of its case. It loses its Z axis just before ``transform``.
    """

    def __init__(
        self,
        data: TrainingData,
        cases: Sequence[Case],
        patch_size: Sequence[int] | None,
        multiple: Factor,
        transform: Transform,
        seed: int,
        few_shapes: bool,
    ) -> None:
        super().__init__([case.name for case in cases], transform, seed)
        self.data, self.cases, self.multiple = data, list(cases), multiple
        self.patch_size = None if patch_size is None else fitted_patch_size(data, patch_size, multiple)
        self._buckets: dict[str, tuple[int, ...]] = {}
        if few_shapes and cases:
            largest = [np.minimum(self._whole(case), self.patch_size or self._whole(case)).tolist() for case in cases]
            self._buckets = dict(zip((case.name for case in cases), bucketed(largest), strict=True))

    def _draw(self, epoch: int, index: int, rng: np.random.Generator) -> Item:
        case = self.cases[index]
        item = self._read(case, self.data.facts[case.name].shape, self._size(epoch, case), rng)
        if self.data.spatial_dims == 2:
            return {name: x[..., 0] if isinstance(x, Tensor) and x.ndim == 4 else x for name, x in item.items()}
        return item

    def _size(self, epoch: int, case: Case) -> Sequence[int]:
        return self.patch_size or self._whole(case)

    def _whole(self, case: Case) -> Sequence[int]:
        shape = self.data.facts[case.name].shape[: self.data.spatial_dims]
        return self._buckets.get(case.name) or (*round_up(shape, self.multiple), 1)[:3]

    def _read(self, case: Case, shape: Sequence[int], size: Sequence[int], rng: np.random.Generator) -> Item:
        raise NotImplementedError


def padded(image: Tensor, size: Sequence[int]) -> Item:
    return {"image": pad_to(image, size), "valid": pad_to(torch.ones_like(image[:1]), size, repeat_edge=False)}


class ScanPatches(_Patches):
    """Random patches of scans that avoid empty air: ``image`` (C, X, Y, Z) and ``valid`` (1, X, Y, Z).

    Args:
        cache: holds the normalised scans on disk.
        cases: those of the cache's data to take patches from.
        patch_size: in voxels, or None for whole scans.
        multiple: what every axis must be a multiple of.
        transform: a MONAI dictionary transform for augmentation. It is seeded for each item.
        seed: with the epoch and the case, it decides an item.
        few_shapes: pad whole scans to three shapes, as a compiled network needs.

    Example::

        from monai_gen.data.training.cache import ScanCache

        patches = ScanPatches(ScanCache("cache", data), data.train, patch_size=(32, 32, 32), multiple=4)
        patches[0]["image"].shape
    """

    def __init__(
        self,
        cache: ScanCache,
        cases: Sequence[Case],
        *,
        patch_size: Sequence[int] | None,
        multiple: int,
        transform: Transform = None,
        seed: int = 0,
        few_shapes: bool = False,
    ) -> None:
        super().__init__(cache.data, cases, patch_size, multiple, transform, seed, few_shapes)
        self.cache = cache

    def _read(self, case: Case, shape: Sequence[int], size: Sequence[int], rng: np.random.Generator) -> Item:
        self.cache.prepare(case)
        tried = []
        for _ in range(_PATCH_TRIES):
            patch = self.cache.read(case, "image", patch_start(shape, size, rng), size)
            tried.append((float((patch > _TISSUE_LEVEL).float().mean()), patch))
            if tried[-1][0] >= _TISSUE_SHARE:
                break
        return padded(max(tried, key=lambda pair: pair[0])[1], size)


class _CaseConditions:
    """The entries that are the same for every patch of a case, with those that ``reader`` makes of its columns."""

    def __init__(self, data: TrainingData, cases: Sequence[Case], reader: Any) -> None:
        self.data, self.reader, problems = data, reader, list[str]()
        self.columns = {case.name: reader.fields_of(case) for case in cases} if reader else {}
        for name, fields in self.columns.items():
            with collected(problems, prefix=f"{name}: "):
                reader.read(fields)
        raise_problems("A conditioner cannot read these cases:", problems)
        self._entries: dict[str, Item] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are spawned, as on a Mac, get what the reader reads: a network on a GPU cannot be sent."""
        if not self.reader:
            return self.__dict__
        entries = {name: self.reader.read(fields) for name, fields in self.columns.items()}
        return self.__dict__ | {"reader": None, "_entries": entries}

    def __call__(self, case: Case) -> Item:
        fields = self.data.fields(case) | self.columns.get(case.name, {})
        read = self.reader.read(fields) if self.reader else self._entries.get(case.name, {})
        entries = {key: torch.as_tensor(value) for key, value in {**self.data.entries(case), **read}.items()}
        return ({"fields": fields} if fields else {}) | entries


class LatentPatches(_Patches):
    """Random patches of fresh posterior draws, unscaled, with each case's spacing, modality and regions.

    A slice also has its ``slice_place``, and with a ``PositionConditioner`` in ``reader`` a patch has its ``position``.
    It has ``landmarks`` if the reader locates labels.

    Args:
        cache: the latents that the encode stage wrote, which a config has as ``@latent_cache``.
        cases: those of the cache's data to take patches from.
        patch_size: in latent voxels, or None for whole volumes.
        stride: what every latent axis must be a multiple of.
        labelled: take the labelled cases only, add ``label`` at image resolution, and put half of the patches over a
            label, an ROI label if there is one.
        with_unlabelled: with ``labelled``, take the other cases too, and give them an empty ``label``.
        extras: each adds volumes that a conditioner reads, as ``extra(patch, item)``.
        reader: a conditioner, or a denoiser or token model with its own, to read each case's columns.
        transform: a MONAI dictionary transform. It is seeded for each item.
        seed: with the epoch and the case, it decides an item.
        augmented_share: the share of the items that are one of the cache's augmented copies.
        body_dropout: the share of the items whose label map loses the body label that the cache added.
        small_size: a second, cheaper size of patch. With it, no patch outgrows its scan.
        small_share: the share of the items that have that size.
        labelled_repeats: if only some cases are labelled, how often an epoch shows each of those.
        few_shapes: pad whole volumes, and patches of both sizes, to three shapes each, as a compiled network needs.
        max_repeats: above 1, an epoch shows each case of a covariate's rare class up to this many times. A repeat
            has that covariate's column as ``repeated_for``.

    Example::

        patches = LatentPatches(latent_cache, data.train, patch_size=(16, 16, 16), stride=4, labelled=True)
        patches[0]["image"].shape, patches[0]["label"].shape
    """

    def __init__(
        self,
        cache: LatentCache,
        cases: Sequence[Case],
        *,
        patch_size: Sequence[int] | None,
        stride: int,
        labelled: bool = False,
        with_unlabelled: bool = False,
        extras: Sequence[Callable[[Patch, Item], Item]] = (),
        reader: Any = None,
        transform: Transform = None,
        seed: int = 0,
        augmented_share: float = 0.0,
        body_dropout: float = 1.0,
        small_size: Sequence[int] | None = None,
        small_share: float = 0.0,
        few_shapes: bool = False,
        max_repeats: int = 1,
        labelled_repeats: int = 1,
    ) -> None:
        if extras and cache.copies and augmented_share:
            raise UserError(
                "Models that read a given scan cannot train on augmented copies. Set augmented_copies to 0."
            )
        self.augmented_share, self.body_dropout = augmented_share, body_dropout
        self._has_position = "position" in getattr(reader, "conditioners", ())
        self._located = getattr(reader, "located_labels", [])
        cases = [case for case in cases if case.label or with_unlabelled or not labelled]
        cache.require(cases)
        self.factors = np.array(along_axes(cache.factor, cache.data.spatial_dims))
        patch_size, small = (own and (self.factors[: len(own)] * own).tolist() for own in (patch_size, small_size))
        multiple = np.multiply(stride, cache.factor).tolist()
        super().__init__(cache.data, cases, patch_size, multiple, transform, seed, few_shapes)
        self.small_size, self.small_share = small and fitted_patch_size(cache.data, small, self.multiple), small_share
        self.cache, self.labelled, self.extras = cache, labelled, extras
        self.label_type = torch.uint8 if cache.data.label_bits <= 8 else torch.int16
        self.conditions = _CaseConditions(cache.data, cases, reader)
        self.columns = self.conditions.columns
        self._repeated_for = [""] * len(cases)
        if labelled and not all(case.label for case in cases):
            self._repeat(cases, {case.name: labelled_repeats - 1 for case in cases if case.label}, "")
        for column in cache.data.covariate_columns:
            self._repeat_rare_classes(cases, column, max_repeats)

    def _repeat_rare_classes(self, cases: Sequence[Case], column: str, max_repeats: int) -> None:
        values, categorical = {case.name: self.data.fields(case)[column] for case in cases}, self.data.categorical
        repeats = rare_class_repeats(
            values, self.data.patients, max_repeats=max_repeats, categorical=column in categorical
        )
        self._repeat(cases, repeats, column)

    def _repeat(self, cases: Sequence[Case], repeats: Mapping[str, int], column: str) -> None:
        """Each repeat has a name of its own, and so its own random numbers."""
        for case in cases:
            for number in range(repeats.get(case.name, 0)):
                self.cases.append(case)
                self.names.append(f"{case.name} (repeat {number + 1} for {column or 'its labels'})")
                self._repeated_for.append(column)

    def _draw(self, epoch: int, index: int, rng: np.random.Generator) -> Item:
        item = super()._draw(epoch, index, rng)
        return item | {"repeated_for": self._repeated_for[index]} if self._repeated_for[-1] else item

    def sized_like(self, key: tuple[int, int]) -> "LatentPatches":
        """The same patches, but all small if the item at this (epoch, position) is, and otherwise none."""
        alike = copy.copy(self)
        alike.small_share = float(self._is_small(key[0], self.cases[key[1]]))
        return alike

    def _is_small(self, epoch: int, case: Case) -> bool:
        return numpy_generator(self.seed, "patch size", epoch, case.name).random() < self.small_share

    def _size(self, epoch: int, case: Case) -> Sequence[int]:
        if not self.small_size:
            return super()._size(epoch, case)
        size = self.small_size if self._is_small(epoch, case) else super()._size(epoch, case)
        # Sizes differ anyway, so a small scan is spared padding that sampling would never meet.
        return tuple(map(min, size, self._whole(case)))

    def _read(self, case: Case, shape: Sequence[int], size: Sequence[int], rng: np.random.Generator) -> Item:
        factors, (cache, item) = self.factors, self.cache.draw_copy(case, rng, self.augmented_share)
        latent_shape, latent_size = (-(-np.array(shape) // factors)).tolist(), (size // factors).tolist()
        points = self._points(cache, case) if self.labelled and case.label else None
        start = patch_start(latent_shape, latent_size, rng, points=points)
        item |= self._latent(cache, case, start, latent_size, rng)
        corner = np.multiply(start, factors).tolist()
        if self.data.spatial_dims == 2:
            item["slice_place"] = slice_places(shape[2])[start[2]]
        if self._has_position:
            item["position"] = latent_positions(corner, size, shape, factors)
        if self._located:
            marked = cache.read(case, "points") if case.label else torch.zeros(0, 4)
            item["landmarks"] = landmarks_of(marked, self._located, shape)
        if self.labelled:
            item["label"] = self._label(cache, Patch(case, corner, tuple(size), rng))
        for extra in self.extras:
            item |= extra(Patch(case, corner, tuple(size), rng), item)
        return item | self.conditions(case)

    def _latent(self, cache: LatentCache, case: Case, start: list, size: list, rng: np.random.Generator) -> Item:
        mean, deviation = (cache.read(case, key, start, size) for key in ("mean", "deviation"))
        return padded(mean + deviation * torch.from_numpy(rng.standard_normal(mean.shape, np.float32)), size)

    def _drops_body(self, patch: Patch) -> bool:
        return self.cache.body_label is not None and patch.rng.random() < self.body_dropout

    def _label(self, cache: LatentCache, patch: Patch) -> Tensor:
        label = (
            cache.read(patch.case, "label", patch.start, patch.size) if patch.case.label else torch.zeros(1, 1, 1, 1)
        )
        if self._drops_body(patch):
            label[label.short() == self.cache.body_label] = 0
        return pad_to(label, patch.size).to(self.label_type)

    def _points(self, cache: LatentCache, case: Case) -> np.ndarray:
        """Latent voxels that show an ROI label, or any label if the case has none of those."""
        points = cache.read(case, "points").numpy()
        in_roi = np.isin(points[:, 0], self.data.roi_labels)
        return (points[in_roi] if in_roi.any() else points)[:, 1:] // self.factors
