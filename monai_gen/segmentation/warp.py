"""The segmenter's spatial augmentation."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import RandomizableTransform, create_grid, create_rotate
from torch import Tensor

# Along each axis of a patch.
_CONTROL_POINTS = 6
# Each label is interpolated alone, which takes too long for more than these.
_MOST_SMOOTH_LABELS = 16


def values_at(channels: Tensor, offsets: Tensor, mode: str = "bilinear") -> Tensor:
    """(C, ...) read at ``offsets`` (dims, ...), in voxels from its middle. Outside it is 0."""
    places = (offsets.movedim(0, -1) * 2 / torch.tensor(channels.shape[1:])).flip(-1)
    return F.grid_sample(channels[None].float(), places[None], mode, align_corners=False)[0]


def labels_at(label: Tensor, offsets: Tensor) -> Tensor:
    """As ``values_at``, for a (1, ...) label map. Each voxel gets the label that has the most of it."""
    present = label[label != 0].unique()
    if not 0 < len(present) <= _MOST_SMOOTH_LABELS:
        return values_at(label, offsets, "nearest")
    shares = values_at(label == present.view(-1, *[1] * len(offsets)), offsets)
    most = shares.max(0, keepdim=True)
    return present[most.indices].float() * (most.values > 1 - shares.sum(0))


class RandWarpd(RandomizableTransform):
    """Turns, zooms, stretches and bends ``image`` and ``label``, in 2D or 3D, and keeps their middle.

    MONAI's transforms would resample once for each of these, which blurs the image and frays thin labels.

    Args:
        size: of the result. A larger input fills the corners that a turn brings in.
        max_angle: in radians, about each axis.
        max_zoom, max_stretch: factors of at least 1, either way: of all axes together, and of each alone.
        max_bend: the deviation of the control points, as a share of ``size``.
    """

    def __init__(
        self,
        size: Sequence[int],
        *,
        max_angle: float = 0.0,
        max_zoom: float = 1.0,
        max_stretch: float = 1.0,
        max_bend: float = 0.0,
        prob: float = 1.0,
    ) -> None:
        super().__init__(prob)
        self.size, self.max_angle, self.max_bend = list(size), max_angle, max_bend
        self.max_zoom, self.max_stretch = max_zoom, max_stretch
        self.grid: Any = create_grid(self.size, homogeneous=False, dtype=torch.float32, backend="torch")

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        self.randomize(None)
        offsets = self._offsets() if self._do_transform else self.grid
        return {**data, "image": values_at(data["image"], offsets), "label": labels_at(data["label"], offsets)}

    def _offsets(self) -> Tensor:
        """For each voxel of the result, where it is read, in voxels from the input's middle."""
        dims, draw = len(self.size), self.R.uniform
        turn = create_rotate(dims, list(self.max_angle * draw(-1, 1, 1 if dims == 2 else 3)))[:dims, :dims]
        linear = turn * self.max_zoom ** draw(-1, 1) * self.max_stretch ** draw(-1, 1, dims)
        coarse = self.R.normal(0, draw(0, self.max_bend), [1, dims, *[_CONTROL_POINTS] * dims]).astype(np.float32)
        mode = "bicubic" if dims == 2 else "trilinear"
        bend = F.interpolate(torch.from_numpy(coarse), self.size, mode=mode, align_corners=True)[0]
        bent = self.grid + bend * torch.tensor(self.size).view(-1, *[1] * dims)
        return torch.einsum("ij,j...->i...", torch.as_tensor(linear, dtype=torch.float32), bent)
