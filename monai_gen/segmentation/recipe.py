"""What a segmenter's training starts from."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.volume import round_up
from monai_gen.errors import UserError
from monai_gen.networks import Architecture
from monai_gen.networks.tuning.fast import accelerate
from monai_gen.segmentation.folder import SegmenterFolder, class_labels


def window_for(data: TrainingData, size: Sequence[int], multiple: int) -> list[int]:
    """A patch of ``size`` at most, and no larger than the median scan needs."""
    dims = data.spatial_dims
    typical = np.median(data.shapes[:, :dims], axis=0).astype(int)
    return list(round_up(np.minimum(size[:dims], typical).tolist(), multiple))


def strides_for(data: TrainingData, size: Sequence[int], levels: int) -> list[int]:
    """Of MONAI's ``UNet``. Its first layer halves a slice, or a large 3D patch, and leaves a small one whole."""
    small = math.prod(window_for(data, size, 1)) <= (48**3 if data.spatial_dims == 3 else 64**2)
    return [1 if small else 2] + [2] * (levels - 2)


def start_segmenter(
    declared: partial, data: TrainingData, *, base: SegmenterFolder | None = None, seed: int = 0
) -> Any:
    """A new network, or the one in ``base``, which must read and label as ``data`` does."""
    if base is None:
        return accelerate(Architecture.of(declared).build(seed, "segmenter"))
    known = base.description
    names = {label: data.label_names.get(label, name) for label, name in known.label_names.items()}
    pairs = {
        "labels": (known.labels, class_labels(data)),
        "label names": (known.label_names, names),
        "channels": (known.num_channels, data.num_channels),
        "spatial_dims": (len(known.window), data.spatial_dims),
    }
    for what, (before, now) in pairs.items():
        if before != now:
            raise UserError(
                f"The segmenter in {base.path} has the {what} {before}, and this run {now}. Train a new one."
            )
    return accelerate(base.network())
