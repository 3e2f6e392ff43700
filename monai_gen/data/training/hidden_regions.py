"""The regions that an inpainting model learns to fill."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from monai_gen.data.training.cache import ScanCache
from monai_gen.data.training.patches import Item, Patch
from monai_gen.errors import UserError

_KINDS = ("box", "label", "slab", "whole")


def ellipsoid(shape: Sequence[int], centre: Sequence[float], radii: Sequence[float]) -> np.ndarray:
    axes = np.ogrid[tuple(slice(size) for size in shape)]
    squares: Any = sum(((x - c) / r).astype(np.float32) ** 2 for x, c, r in zip(axes, centre, radii, strict=True))
    return squares <= 1


def grown(mask: np.ndarray, voxels: int | Sequence[int]) -> np.ndarray:
    """Every voxel within this many steps of the mask, along each axis."""
    return ndimage.maximum_filter(mask, (2 * np.asarray(voxels) + 1).tolist(), mode="constant")


class HiddenRegions:
    """Adds the patch's own scan as ``source``, and a random ``region`` of it to hide.

    Args:
        lesions: the labels whose shapes are hidden. Half of those shapes are moved off their lesion, so that a
            shape alone does not mean a lesion, and removal is learnt too.
        shares: how often each kind of region is drawn: ``box``, ``label``, ``slab`` and ``whole``.
    """

    def __init__(self, cache: ScanCache, *, lesions: Sequence[int], shares: Mapping[str, float]) -> None:
        if not set(shares) <= set(_KINDS) or min(shares.values(), default=0) < 0 or not sum(shares.values()):
            raise UserError(
                f"The regions' shares are {dict(shares)}. Give positive ones for any of {', '.join(_KINDS)}."
            )
        self.cache, self.lesions, self.shares = cache, list(lesions), shares

    def __call__(self, patch: Patch, item: Item) -> Item:
        weights = np.array(list(self.shares.values()), dtype=float)
        kind = patch.rng.choice(list(self.shares), p=weights / weights.sum())
        draw = {"box": self._box, "label": self._label, "slab": self._slab}.get(kind)
        region = draw(patch, item) if draw else np.ones(patch.size, bool)
        return {"source": patch.of(self.cache, "image"), "region": torch.from_numpy(region)[None]}

    def _box(self, patch: Patch, item: Item) -> np.ndarray:
        region = np.zeros(patch.size, bool)
        sides = np.ceil(patch.rng.uniform(0.15, 0.6, 3) * patch.size).astype(int)
        corner = patch.rng.integers(np.subtract(patch.size, sides) + 1)
        region[*map(slice, corner, corner + sides)] = True
        return region

    def _slab(self, patch: Patch, item: Item) -> np.ndarray:
        region, axis = np.zeros(patch.size, bool), patch.rng.integers(self.cache.data.spatial_dims)
        planes = int(np.ceil(patch.rng.uniform(0.1, 0.5) * patch.size[axis]))
        region.swapaxes(0, axis)[slice(planes) if patch.rng.random() < 0.5 else slice(-planes, None)] = True
        return region

    def _label(self, patch: Patch, item: Item) -> np.ndarray:
        rng, size = patch.rng, np.array(patch.size)
        shape = np.isin(item["label"][0].numpy(), self.lesions) if "label" in item else np.zeros(size, bool)
        if not shape.any():
            centre = rng.uniform(0.2, 0.8, 3) * size * (size > 1)  # A slice cuts it through the middle.
            return ellipsoid(patch.size, centre, rng.uniform(0.1, 0.25, 3) * size)
        if rng.random() < 0.5:
            shape = np.roll(shape, rng.integers(-size // 4, size // 4 + 1), (0, 1, 2))
        return grown(shape, int(rng.integers(1, 4)))
