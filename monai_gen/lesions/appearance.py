"""A lesion's intensities. One description of a lesion in its host is fitted to real ones, and paints new ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from monai_gen.data.labels.lesions import Box
from monai_gen.lesions.fields import blurred, distance_to, local_mean, smooth_noise
from monai_gen.lesions.hosts import Host
from monai_gen.lesions.profile import Look, Spread
from monai_gen.lesions.shapes import depth_in

# Lengths are in voxels of the scan's shortest side. Nothing changes beyond the margin.
MARGIN = 3
_EDGES = (0.5, 0.8, 1.1, 1.5)
_HOST_EDGE = 0.8
_GRAIN = 1.0
# How much of their variation a lesion's channels have in common, and how much of the host's anatomy shows through.
_COMMON = 0.5
_SHOWING = 0.5


class Appearance(NamedTuple):
    """One real lesion's values of ``Look``."""

    contrast: np.ndarray
    level: np.ndarray
    core: np.ndarray
    mottling: np.ndarray
    mottle_mm: float
    grain: np.ndarray
    edge_mm: float
    visibility: float
    spill: float


def _by_channel(values: np.ndarray) -> np.ndarray:
    return values[:, None, None, None]


def draw_contrast(spreads: Sequence[Spread], rng: np.random.Generator) -> np.ndarray:
    """A lesion that is marked in one channel tends to be so in the others."""
    common = rng.normal() * np.array([np.copysign(1, own.mean) for own in spreads])
    draws = np.sqrt(_COMMON) * common + np.sqrt(1 - _COMMON) * rng.normal(size=len(spreads))
    return np.array([own.at(draw) for own, draw in zip(spreads, draws, strict=True)])


@dataclass(frozen=True)
class Canvas:
    """A box of a scan, with the masks in it of the host, which includes the lesion, and of one lesion."""

    host: Host
    box: Box
    inside: np.ndarray
    lesion: np.ndarray

    @cached_property
    def image(self) -> np.ndarray:
        return self.host.site.image[:, *self.box].astype(np.float32)

    @cached_property
    def distance(self) -> np.ndarray:
        return distance_to(self.lesion, self.host.site.pitch)

    @cached_property
    def healthy(self) -> np.ndarray:
        """The host around the lesion, without the voxels that it shares with a lesion or a neighbour, if any remain."""
        site = self.host.site
        others = ~self.lesion & ~np.isin(site.label[self.box], site.lesions)
        clear = self.inside & others & (self.distance > 1.5)
        choices = (clear & (self._host_share > 0.85), clear, self.inside & others, others)
        return next((mask for mask in choices if mask.sum() >= 8), np.ones_like(clear))

    @cached_property
    def _host_share(self) -> np.ndarray:
        return self._blurred(self.inside, _HOST_EDGE)

    def _blurred(self, values: np.ndarray, width: float) -> np.ndarray:
        return blurred(values, width / self.host.site.pitch)

    @cached_property
    def level(self) -> np.ndarray:
        """The healthy host's intensity in each channel."""
        return np.median(self.image[:, self.healthy], axis=1)

    @cached_property
    def _detail(self) -> np.ndarray:
        """The image less a flat host that fades into its neighbours, in the host's units."""
        level = _by_channel(self.level)
        beyond = local_mean(self.image, self._host_share < 0.15, 1.2 / self.host.site.pitch, level)
        return (self.image - beyond - self._host_share * (level - beyond)) / _by_channel(self.host.unit)

    def _share(self, region: np.ndarray, edge: float) -> np.ndarray:
        """How much of each voxel a region fills. At the host's border it fades as the host does, leaving no seam."""
        share = self._host_share * local_mean(region, self.inside, edge / self.host.site.pitch, 0)
        return share * (self.distance <= MARGIN)

    @cached_property
    def _core(self) -> np.ndarray:
        depth = depth_in(self.host.site, self.lesion)
        return self._blurred((depth - depth[self.lesion].mean()) * self.lesion, _GRAIN)

    def _parts(self, inner: Sequence[np.ndarray], edge: float) -> np.ndarray:
        """The fields that the contrasts multiply: the lesion, its core, and each nested region."""
        whole = self._share(self.lesion, edge)
        return np.stack([whole, whole * self._core, *(self._share(region, edge) for region in inner)])

    def measure(self, inner: Sequence[np.ndarray]) -> tuple[Appearance, np.ndarray]:
        """Of the real lesion that the image has, with a row of contrasts for each nested region."""
        near, fits = self.inside & (self.distance <= MARGIN), []
        for edge in _EDGES:
            parts = self._parts(inner, edge)
            rows, values = parts[:, near].T, self._detail[:, near].T
            # A core or a nested region of a few voxels must not explain the noise.
            ridge = np.diag([1e-3, 1 + 0.002 * self.lesion.sum(), *[1] * len(inner)])
            contrasts = np.linalg.solve(rows.T @ rows + ridge, rows.T @ values)
            fits.append((np.square(values - rows @ contrasts).sum(), edge, contrasts))
        _, edge, contrasts = min(fits, key=lambda fit: fit[0])
        texture = self._detail - np.tensordot(contrasts.T, self._parts(inner, edge), 1)
        coarse, site = self._blurred(texture, _GRAIN), self.host.site
        fine, mottling = texture - coarse, coarse[:, self.lesion].std(1)
        grain = fine[:, self.lesion].std(1) / (fine[:, self.healthy].std(1) + 1e-6)
        axes = [1 + axis for axis in range(3) if axis != site.stack_axis]
        slope = np.mean([ndimage.correlate1d(coarse, [-0.5, 0, 0.5], axis)[:, self.lesion] ** 2 for axis in axes])
        width = float(np.clip(np.sqrt(np.mean(mottling**2) / (2 * slope + 1e-12)), _GRAIN, 20))
        return Appearance(
            contrasts[0], self.level * site.is_ct, contrasts[1], mottling, width * site.voxel_mm,
            grain.clip(0.5, 1.5), edge * site.voxel_mm, *self.checks(self.image, inner),
        ), contrasts[2:]  # fmt: skip

    def painted(
        self,
        look: Look,
        contrasts: np.ndarray,
        inner: Sequence[np.ndarray],
        texture: float,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """The box with a new lesion. ``contrasts`` has rows as ``_parts`` has, and ``texture`` scales the usual one."""
        site = self.host.site
        parts = self._parts(inner, min(look.edge_mm / site.voxel_mm * rng.uniform(0.7, 1.3), _EDGES[-1]))
        # The host's anatomy fades, and its fine noise stays, since that is the scanner's.
        coarse = self._blurred(self._detail, _GRAIN)
        anatomy = coarse - _by_channel(coarse[:, self.lesion].mean(1))
        wanted, present = texture * np.array(look.mottling), anatomy[:, self.lesion].std(1) + 1e-6
        kept = np.minimum(_SHOWING, np.sqrt(0.5) * wanted / present)
        widths = look.mottle_mm * np.exp(rng.uniform(-0.3, 0.7)) / site.spacing
        common, *own = (smooth_noise(self.lesion.shape, widths, rng) for _ in range(1 + len(wanted)))
        noise = np.sqrt(_COMMON) * _by_channel(np.copysign(1, contrasts[0])) * common + np.sqrt(1 - _COMMON) * np.stack(
            own
        )
        noise -= _by_channel(noise[:, self.lesion].mean(1))
        pattern = _by_channel(kept) * anatomy + _by_channel(np.sqrt(wanted**2 - (kept * present) ** 2)) * noise
        fine = self._detail - coarse
        limit = _by_channel(np.quantile(abs(fine[:, self.healthy]), 0.9, axis=1))  # Beyond it are the anatomy's edges.
        pattern += _by_channel(np.array(look.grain)) * fine.clip(-limit, limit) - fine
        change = np.tensordot(contrasts.T, parts, 1) + parts[0] * (pattern - coarse)
        return (self.image + change * _by_channel(self.host.unit)).astype(np.float32)

    def checks(self, image: np.ndarray, inner: Sequence[np.ndarray]) -> tuple[float, float]:
        """How far the lesion stands out of its surroundings' noise, and the share of those that looks as it does."""
        rim = self.lesion & ~inner[0] if len(inner) else self.lesion
        close = self.healthy & (self.distance <= 2 * MARGIN)
        around = image[:, close if close.sum() >= 8 else self.healthy]
        level, noise = np.median(around, axis=1), around.std(1) + 1e-3 * self.host.unit
        contrast = (image[:, rim if rim.any() else self.lesion].mean(1) - level) / noise
        likeness = contrast @ ((around - level[:, None]) / noise[:, None])
        return float(np.linalg.norm(contrast)), float((likeness >= 0.8 * contrast @ contrast).mean())
