"""Conditioners that tell a model which part of a scan it is drawing."""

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


@register_network
class PositionConditioner(Conditioner):
    """``position`` (B, 3, x, y, z), concatenated: where each latent voxel lies in its scan, from -1 to 1."""

    name = "position"

    def __init__(self, spatial_dims: int = 3) -> None:
        super().__init__(spatial_dims=spatial_dims)
        self.channels = spatial_dims

    def forward(self, batch: Batch) -> Inputs:
        return {"concat": self._take(batch, "position")[:, : self.channels].float()}


def conditioners_for_stacks(data: TrainingData) -> list[Conditioner]:
    """A ``PlaceConditioner`` if the data is 2D and has more than single slices."""
    return [PlaceConditioner()] if data.spatial_dims == 2 and data.shapes[:, 2].max() > 1 else []
