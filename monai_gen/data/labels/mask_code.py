"""A mask as a small, smooth volume that a denoiser can learn, and the way back. Neither way is learnt."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch import Tensor

from monai_gen.data.io.formats import MAX_LABEL
from monai_gen.data.labels.anatomy import Norm, thick_axes
from monai_gen.data.slices import latent_positions
from monai_gen.utils.limits import MAX_AXIS_SIZE
from monai_gen.utils.seeding import numpy_generator

# Labels count as neighbours if one covers this share of the other's surface.
_NEIGHBOURLY = 0.05
_PLACING_ROUNDS = 300
# A warp has this many knots along each axis, which move by about this share of the box at full strength.
_KNOTS, _WARP = 3, 0.05

Side = Annotated[int, Field(ge=1, le=MAX_AXIS_SIZE)]


def coarsened(shape: Sequence[int], spacing: Sequence[float], voxels: int) -> list[int]:
    """The shape of at most so many voxels over the same box, with the finest axes coarsened first."""
    size, step = np.array(shape), min(spacing)
    while size.prod() > voxels:
        step *= 1.02
        size = np.clip(np.multiply(shape, spacing) / step, 1, shape).round().astype(int)
    return size.tolist()


def nearest_places(count: int, among: int) -> np.ndarray:
    """For each of ``count`` voxels along an axis, the nearest when that axis has ``among``."""
    return ((np.arange(count) + 0.5) * among / count).astype(int)


def _vectors(labels: Sequence[int], norms: Sequence[Norm]) -> np.ndarray:
    """Points that lie 1 apart for neighbours and 2 for other labels, as nearly as stress majorisation finds.

    A blend of two labels that never touch then passes through what lies between them, so a thin wall stays closed.
    """
    wanted = 2 - 2 * np.eye(count := len(labels))
    for norm in (norm for norm in norms if norm.kind == "contact"):
        a, b = labels.index(norm.label), labels.index(norm.other)
        wanted[a, b] = wanted[b, a] = min(wanted[a, b], 2 - min(norm.mean / _NEIGHBOURLY, 1))
    points = numpy_generator("label vectors").normal(size=(count, min(count - 1, 2 * count.bit_length())))
    for _ in range(_PLACING_ROUNDS):
        pulls = wanted / np.maximum(cdist(points, points), 1e-9)
        points = (pulls.sum(1, keepdims=True) * points - pulls @ points) / count
    return points


class MaskCode(BaseModel):
    """The box around a mask's labels, stretched to ``shape``. Each voxel holds the mean of its labels' ``vectors``.

    Along a ``sliced`` axis, each plane of the code is one slice. A code of pictures has no third axis.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    labels: list[Annotated[int, Field(ge=0, le=MAX_LABEL)]]
    vectors: list[list[FiniteFloat]]
    shape: tuple[Side, Side, Side]
    sliced: tuple[bool, bool, bool]

    @model_validator(mode="after")
    def _is_a_table(self) -> "MaskCode":
        if len(self.vectors) != len(self.labels) or len({len(row) for row in self.vectors}) != 1:
            raise ValueError("vectors needs one row for each label, all of one length")
        return self

    @classmethod
    def fit(
        cls,
        labels: list[int],
        norms: Sequence[Norm],
        box: Sequence[int],
        spacing: Sequence[float],
        *,
        voxels: int,
        multiple: int,
    ) -> "MaskCode":
        """For masks whose usual ``box`` has this spacing: about so many ``voxels``, with sides of this ``multiple``."""
        size = np.array(coarsened(box, spacing, voxels))
        sliced = thick_axes(box, spacing) & (size == box)
        shape = multiple * np.where(sliced, np.ceil(size / multiple), np.maximum(np.rint(size / multiple), 1))
        return cls(
            labels=labels,
            vectors=_vectors(labels, norms).round(3).tolist(),
            shape=[*shape[:2], shape[2] if box[2] > 1 else 1],  # type: ignore[arg-type]
            sliced=sliced.tolist(),
        )

    @property
    def size(self) -> tuple[int, ...]:
        """The spatial size that the denoiser sees."""
        return self.shape if self.shape[2] > 1 else self.shape[:2]

    @property
    def channels(self) -> int:
        return len(self.vectors[0])

    def strides(self, levels: int) -> list[list[int]]:
        """A U-Net's factors from each level to the next. A short axis waits until the others have caught up."""
        size, strides = np.array(self.size), []
        for _ in range(levels - 1):
            strides.append(np.where(2 * size >= size.max(), 2, 1))
            size = size // strides[-1]
        return np.array(strides).tolist()

    def positions(self) -> Tensor:
        return latent_positions([0] * 3, self.shape, self.shape, [1] * 3).reshape(3, *self.size)

    def encode(self, box: Tensor, warp: float = 0.0, generator: torch.Generator | None = None) -> Tensor:
        """The code of (X, Y, Z) labels. A ``warp`` of up to 1 bends them at random, with the box's faces in place."""
        table = torch.tensor(self.vectors[:1]).repeat(max(*self.labels, int(box.max())) + 1, 1)
        table[self.labels] = torch.tensor(self.vectors)
        samples = [1 if sliced else 2 for sliced in self.sliced]
        fine = np.multiply(self.shape, samples).tolist()
        places = latent_positions([0] * 3, fine, fine, [1] * 3)
        if warp:
            knots = 2 * _WARP * warp * torch.randn(1, 3, *[_KNOTS] * 3, generator=generator)
            moves = F.interpolate(knots, fine, mode="trilinear", align_corners=True)[0]
            places = places + moves * torch.cos(places * math.pi / 2)
        for axis in (axis for axis in range(3) if self.sliced[axis]):
            slices = torch.from_numpy(nearest_places(fine[axis], box.shape[axis]))
            places[axis].movedim(axis, -1)[:] = (2 * slices + 1) / box.shape[axis] - 1
        volume, grid = table[box.long()].movedim(-1, 0), places.flip(0).movedim(0, -1)
        sampled = F.grid_sample(volume[None], grid[None], padding_mode="border", align_corners=False)
        return F.avg_pool3d(sampled, samples).reshape(self.channels, *self.size)

    def decode(self, code: Tensor, shape: Sequence[int]) -> np.ndarray:
        """Labels of this shape: by cubic splines between the code's voxels, and then the nearest vector."""
        along_x, along_y, along_z = map(_stretching, self.shape, shape, self.sliced)
        planes = torch.einsum("cxyz,ix->icyz", code.float().cpu().reshape(-1, *self.shape), along_x)
        vectors, labels = torch.tensor(self.vectors), np.array(self.labels)
        result = np.empty(shape, np.uint8 if labels.max() < 256 else np.int16)
        for plane, output in zip(planes, result, strict=True):
            nearness = (along_y @ plane @ along_z.T).movedim(0, -1) @ vectors.T - vectors.square().sum(1) / 2
            output[:] = labels[nearness.numpy().argmax(-1)]
        return result


def _stretching(size: int, wanted: int, sliced: bool) -> Tensor:
    """The (wanted, size) matrix that interpolates along one axis."""
    if sliced:
        return torch.eye(size)[nearest_places(wanted, size)]
    return torch.from_numpy(ndimage.zoom(np.eye(size), (wanted / size, 1), mode="reflect", grid_mode=True)).float()
