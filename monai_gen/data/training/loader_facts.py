"""What a user's own loader gives, as far as a model must know it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import MetaTensor
from monai.utils import ensure_tuple
from nibabel import affines, orientations
from torch import Tensor

from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.io.formats import MAX_LABEL
from monai_gen.errors import UserError, brief

# Noise and interpolation take scaled images a little past 0, and scaling by a percentile takes them past 1.
_ABOUT_UNIT = (-0.15, 1.5)
_VALUES_OF_A_BATCH = 2**16
# Among this many images, random flips and turns would have left some in RAS order.
_ENOUGH_TO_SEE_RAS = 64


@dataclass(frozen=True)
class BatchFacts:
    """``levels`` are the images' lowest value, their 1st and 99.5th percentiles, and their highest value.

    ``labels`` are the ids in a label map. Of a label with several channels they are the channels that occur, from 1,
    and 0 if some voxel is in none.
    """

    shape: tuple[int, ...]
    levels: list[float]
    affines: list[np.ndarray]
    labels: list[int]
    label_channels: int
    modality_codes: list[int]
    is_from_pictures: bool

    @classmethod
    def of(cls, given: Any, image: Tensor, label: Tensor | None = None, modality: Tensor | None = None) -> "BatchFacts":
        """``given`` is the batch as the loader gave it, whose MetaTensors still have their affines."""
        if not image.isfinite().all():
            raise UserError("The loader gives an image with values that are not finite. Replace them in a transform.")
        values = image.flatten().float().cpu()
        # An odd stride does not fall in step with the rows of an image.
        percentiles = np.percentile(values[:: len(values) // _VALUES_OF_A_BATCH | 1].numpy(), [1, 99.5]).tolist()
        parts = given.values() if isinstance(given, Mapping) else given if isinstance(given, Sequence) else [given]
        placed = next((part for part in parts if isinstance(part, MetaTensor) and part.ndim > 3), None)
        files = () if placed is None else ensure_tuple(placed.meta.get("filename_or_obj"))
        return cls(
            shape=tuple(image.shape),
            levels=[float(values.min()), *percentiles, float(values.max())],
            affines=[] if placed is None else list(placed.affine.cpu().numpy().reshape(-1, *placed.affine.shape[-2:])),
            labels=[] if label is None else _labels_in(label.cpu()),
            label_channels=0 if label is None else label.shape[1],
            modality_codes=modality.unique().tolist() if isinstance(modality, Tensor) else [],
            is_from_pictures=any(is_bitmap(Path(str(file))) for file in files),
        )


def _labels_in(label: Tensor) -> list[int]:
    values, highest = label.unique().float(), MAX_LABEL if label.shape[1] == 1 else 1
    if len(wrong := values[(values != values.round()) | (values < 0) | (values > highest)]):
        raise UserError(
            f"The loader gives labels such as {brief((f'{value:g}' for value in wrong), 3)}, and a mask has whole "
            f"numbers from 0 to {highest}. Resample labels with mode='nearest', and do not scale their intensity."
        )
    if label.shape[1] == 1:
        return values.long().tolist()
    if (label.sum(1) > 1).any():
        raise UserError("The label's channels overlap, and a mask has one label in each voxel. Give a label map.")
    return ((label.byte().argmax(1) + 1) * label.bool().any(1)).unique().tolist()


@dataclass(frozen=True)
class LoaderFacts:
    """The facts of a loader's first batches. ``num_items`` is the length of its data set."""

    batches: list[BatchFacts]
    num_items: int

    @property
    def channels(self) -> int:
        return self.batches[0].shape[1]

    @property
    def shapes(self) -> np.ndarray:
        """A row of spatial sizes for each batch."""
        return np.array([batch.shape[2:] for batch in self.batches])

    @property
    def extremes(self) -> tuple[float, float]:
        return min(batch.levels[0] for batch in self.batches), max(batch.levels[3] for batch in self.batches)

    @property
    def usual_range(self) -> tuple[float, float]:
        """0-1 for images in about that range. For others, from the lowest value to the usual 99.5th percentile."""
        levels, (lowest, highest) = np.array([batch.levels for batch in self.batches]), self.extremes
        top = float(np.median(levels[:, 2]))
        if levels[:, 1].min() >= _ABOUT_UNIT[0] and top <= _ABOUT_UNIT[1]:
            return 0.0, 1.0
        return lowest, top if top > lowest else highest

    @property
    def spacings(self) -> np.ndarray:
        """A row for each image with a place in space. The identity is what a MetaTensor has when it is given none."""
        dims = self.shapes.shape[1]
        placed = [own for batch in self.batches for own in batch.affines if not np.array_equal(own, np.eye(len(own)))]
        return np.array([affines.voxel_sizes(own)[:dims] for own in placed]).reshape(-1, dims)

    @property
    def modality_codes(self) -> list[int]:
        return sorted({code for batch in self.batches for code in batch.modality_codes})

    @property
    def channel_labels(self) -> list[int] | None:
        """The id that each channel of a one-hot label stands for. If they cover every voxel, the first is 0."""
        if (count := self.batches[0].label_channels) < 2:
            return None
        first = int(any(0 in batch.labels for batch in self.batches))
        return list(range(first, first + count))

    @property
    def labels(self) -> list[int]:
        found = sorted({label for batch in self.batches for label in batch.labels})
        return [label - 1 for label in found] if self.channel_labels and 0 in self.channel_labels else found

    def check_orientation(self) -> None:
        """Generation puts every mask in RAS order, so networks that saw another would draw mirrored anatomy."""
        dims = self.shapes.shape[1]
        found = [
            "".join(map(str, orientations.aff2axcodes(own)[:dims])) for batch in self.batches for own in batch.affines
        ]
        in_ras = {"RAS", "RA", "RS", "AS"}.intersection(found)
        if not in_ras and (len(set(found)) == 1 or len(found) >= _ENOUGH_TO_SEE_RAS):
            raise UserError(
                f"The loader's images are in {brief(sorted(set(found)))} order, and a model generates in RAS order. "
                'Add Orientationd(keys=["image", "label"], axcodes="RAS") to its transforms, and train with that.'
            )
