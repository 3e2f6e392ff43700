"""A real scan that a sample starts from, and how the sample is put together with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.labels.lesions import Box
from monai_gen.data.tissue import background_of
from monai_gen.data.volume import Volume
from monai_gen.lesions.insertion import Insertion

COUNTERFACTUAL = "counterfactual"
# A voxel outside the model's window, such as air, enters it once it changes by more than this share of the window.
_ENTERING = 0.2


def within_slices(voxels: int, stack_axis: int | None, *, across: int = 0) -> list[int]:
    """A length for each axis, with another for a stack's."""
    return [across if axis == stack_axis else voxels for axis in range(3)]


@dataclass(frozen=True)
class GivenScan:
    """Arrays are (channels, X, Y, Z), laid out as ``mask.to_ras()``.

    Args:
        mask: the sample's grid and its label map.
        source: what the model sees, in about 0-1, except where ``region`` hides it.
        bounds: what 0 and 1 stand for, if the sample is to keep the scan's own units.
        original: the scan in its own units, if only the region is to change.
        blend: the width in voxels of the margin around the region, in which the sample fades into the original.
        context: voxels around that margin which the model is shown. The rest of the scan is not processed.
        entries: more entries of the batch.
        stack_axis: for a 2D model, the axis across the slices. Margins do not reach along it.
    """

    mask: Volume
    source: np.ndarray
    region: np.ndarray
    bounds: tuple[Any, Any] | None = None
    original: np.ndarray | None = None
    blend: int = 2
    context: int = 32
    entries: dict[str, Any] = field(default_factory=dict)
    stack_axis: int | None = None

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The arrays that change when the scan or its labels do."""
        return self.source, self.region, self.mask.array, self.mask.affine.round(4), *self.entries.values()

    @cached_property
    def box(self) -> Box:
        """The part of the scan to sample."""
        if self.original is None:
            return (slice(None),) * 3
        (box,) = ndimage.find_objects(self.region[0].view(np.uint8))
        margins = within_slices(self.blend + self.context, self.stack_axis)
        return tuple(slice(max(axis.start - n, 0), axis.stop + n) for axis, n in zip(box, margins, strict=True))

    def composed(self, sample: np.ndarray) -> np.ndarray:
        """The result in the scan's own units, from a sample of ``box`` in about 0-1."""
        assert self.bounds is not None
        low, high = self.bounds
        sample = (sample * (high - low) + low).astype(np.float32)
        if self.original is None:
            return sample
        result, outside = self.original.copy(), ~self.region[0][self.box]
        distance = ndimage.distance_transform_edt(outside, within_slices(1, self.stack_axis, across=self.blend + 1))
        weight, inner = 1 - distance / (self.blend + 1), result[:, *self.box]
        np.copyto(inner, inner + weight * (sample - inner), casting="same_kind", where=distance <= self.blend)
        inner[:, ~outside] = sample[:, ~outside]
        return result

    def background(self, sample: np.ndarray, channels: Sequence[int]) -> np.ndarray:
        """Where an edit of a scan with a zero background is zero in ``channels``, given a sample of ``box``."""
        assert self.original is not None
        label, region = self.mask.to_ras().array[0], self.region[0]
        empty = ~self.original[channels].any(axis=0) & ~(region & (label > 0))
        if empty[region].all():  # The region is an extension, where only the sample says what is tissue.
            empty[self.box] &= background_of(sample[channels].clip(0), label[self.box]) | ~region[self.box]
        return empty

    def companions(self, image: Volume) -> dict[str, Volume]:
        """What is saved beside the sample: an edit's region, or else what the model was shown, from 0 to 1000."""
        if self.original is not None:
            return {"region": self.mask.from_ras(self.region.astype(np.uint8))}
        return {"input": self.mask.from_ras(np.where(self.region, 0, 1000 * self.source).astype(np.float32))}


@dataclass(frozen=True, kw_only=True)
class InsertedScan(GivenScan):
    """A scan that has its new lesions already, so that no network runs. ``outline`` is the user's own lesion mask."""

    insertion: Insertion
    label_before: np.ndarray
    outline: np.ndarray | None

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self.source, self.label_before, self.mask.affine.round(4), 0 if self.outline is None else self.outline


@dataclass(frozen=True, kw_only=True)
class CounterfactualScan(GivenScan):
    """``scan`` is in its own units, and ``own_fields`` has its true sentence and covariates, by column."""

    scan: np.ndarray
    own_fields: Mapping[str, str]
    rule: IntensityRule
    modality: str

    def changed_by(self, change: Volume) -> Volume:
        """The scan plus a change on the scale of ``source``, so that it keeps the detail that an autoencoder loses."""
        (low, high), scaled = self.rule.bounds(self.scan, self.modality), change.to_ras().array
        beyond_window = self.scan - (low + self.source * (high - low))
        result = self.scan + scaled * (high - low) - beyond_window * np.clip(abs(scaled) / _ENTERING - 1, 0, 1)
        result = np.maximum(result, np.minimum(self.scan, low))
        if self.modality in self.rule.zero_background:
            channels = self.rule.without_ct(self.modality, len(result))
            result[channels] *= self.scan[channels].any(axis=0)
        return self.mask.from_ras(result.astype(np.float32))

    def companions(self, image: Volume) -> dict[str, Volume]:
        """The sample less the scan."""
        return {"difference": self.mask.from_ras((image.to_ras().array - self.scan).astype(np.float32))}
