"""Several sets of a denoiser's inputs as one batch, which an accelerator runs faster than one after another."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from monai_gen.networks.conditioned import Conditions
from monai_gen.networks.conditioners.base import Inputs
from monai_gen.networks.tuning.mask_embedding import EmbeddedControl

# Latent voxels in one call. Beyond this a GPU is busy without a batch, which then only costs memory.
MAX_STACKED_VOXELS = 2 * 64**3
# Another keyword of a user's own U-Net need not have a row for each sample.
_BY_SAMPLE = {"concat", "tokens", "control", "context", "class_labels"}
_BY_SAMPLE |= {"spacing_tensor", "top_region_index_tensor", "bottom_region_index_tensor"}


def layout(inputs: Inputs, size: int) -> Hashable | None:
    """What must be equal for inputs of ``size`` samples to be stacked. None if these cannot be."""
    found = []
    for key, value in inputs.items():
        tensor = value.features if isinstance(value, EmbeddedControl) else value
        if key.partition(".")[0] not in _BY_SAMPLE or not isinstance(tensor, Tensor) or tensor.shape[:1] != (size,):
            return None
        found.append((key, tensor is value, tensor.shape, tensor.dtype))
    return tuple(found)


def stacked(parts: Sequence[Inputs]) -> Inputs:
    """Inputs of one layout, joined along the batch."""
    return {
        key: EmbeddedControl(torch.cat([part[key].features for part in parts]))
        if isinstance(first, EmbeddedControl)
        else torch.cat([part[key] for part in parts])
        for key, first in parts[0].items()
    }


def conditions_layout(conditions: Conditions) -> Hashable | None:
    """``layout`` for one sample's conditions, with their guides."""
    parts = tuple((scale, layout(inputs, 1)) for scale, inputs in ((1.0, conditions.inputs), *conditions.guides))
    return None if any(own is None for _, own in parts) else parts


def stacked_conditions(parts: Sequence[Conditions]) -> Conditions:
    guides = zip(*(part.guides for part in parts), strict=True)
    return Conditions(
        stacked([part.inputs for part in parts]),
        [(guide[0][0], stacked([inputs for _, inputs in guide])) for guide in guides],
        parts[0].early_scale,
    )
