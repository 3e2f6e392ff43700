"""The conditioner that tells a 2D model which slice of a stack it is drawing."""

import torch

from monai_gen.data.training.dataset import TrainingData
from monai_gen.networks.architecture import register_network
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs


@register_network
class PlaceConditioner(Conditioner):
    """``slice_place`` (B,), from 0 to 1 along the stack, concatenated as a point on a half circle."""

    name = "place"
    channels = 2

    def forward(self, batch: Batch) -> Inputs:
        angle = torch.pi * self._take(batch, "slice_place").float()
        return {"concat": torch.stack([angle.cos(), angle.sin()], dim=1)}


def conditioners_for_stacks(data: TrainingData) -> list[Conditioner]:
    """A ``PlaceConditioner`` if the data is 2D and has more than single slices."""
    return [PlaceConditioner()] if data.spatial_dims == 2 and data.shapes[:, 2].max() > 1 else []
