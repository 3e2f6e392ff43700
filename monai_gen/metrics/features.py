"""Features of slices in three planes, from a pretrained 2D network."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_gen.utils.devices import autocast, resolve_device
from monai_gen.utils.pretrained import imagenet_normalized, load_pretrained

PLANES = ("sagittal", "coronal", "axial")


class SliceFeatures:
    """Maps an (X, Y, Z) RAS image in 0-1 to (3, slices, width), for slices spread over the middle 60% of each axis.

    With ``spatial_dims=2``, or for a picture, there is only the plane of the slices along Z: (1, slices, width).

    Args:
        network: a Hugging Face image model by name or folder, or a module from (N, 3, size, size) to (N, width).
        size: of the square that each slice is stretched to, before ImageNet's normalisation.
    """

    def __init__(
        self,
        network: Any = "facebook/dinov2-small",
        *,
        slices: int = 8,
        size: int = 224,
        device: str | torch.device | None = None,
        precision: str = "auto",
        spatial_dims: int = 3,
    ) -> None:
        self.spatial_dims = spatial_dims
        self.slices, self.size, self.device, self.precision = slices, size, resolve_device(device), precision
        network = load_pretrained(network, setting="extractor") if isinstance(network, str | Path) else network
        self.network = network.to(self.device).eval()

    @torch.no_grad()
    def __call__(self, image: Tensor) -> Tensor:
        pictures, rows = list[Tensor](), list[Tensor]()
        for axis in [2] if self.spatial_dims == 2 or image.shape[2] == 1 else range(3):
            places = ((0.2 + 0.6 * (torch.arange(self.slices) + 0.5) / self.slices) * image.shape[axis]).long()
            places, repeats = places.unique(return_inverse=True)  # A thin stack has fewer slices than are asked for.
            rows.append(repeats + sum(map(len, pictures)))
            planes = image.movedim(axis, 0)[places].rot90(1, (1, 2))[:, None].float().clamp(0, 1)
            pictures.append(F.interpolate(planes, self.size, mode="bilinear", antialias=True))
        with autocast(self.precision, self.device):
            output = self.network(imagenet_normalized(torch.cat(pictures).to(self.device)))
        if not isinstance(output, Tensor):
            pooled = getattr(output, "pooler_output", None)
            output = output.last_hidden_state[:, 0] if pooled is None else pooled
        return output.float().flatten(1).cpu()[torch.stack(rows)]
