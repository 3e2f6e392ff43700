"""Filtering, resampling and affine registration of small (X, Y, Z) volumes whose voxels are cubes.

With ``dims=2`` a volume is a stack, and nothing mixes its slices. A pose is a 3 x 4 matrix that takes a point, with a 1
appended, to a place in a volume. Both are in voxels.
"""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

_SCALES = (0.7, 1.43)


@lru_cache(1024)
def _gaussian(size: int, sigma: float) -> Tensor:
    """SciPy's Gaussian filter as a matrix. On so short an axis, a product is several times as fast."""
    return torch.from_numpy(ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), sigma))


def along_axes(volumes: Tensor, matrices: list[Tensor]) -> Tensor:
    """(..., X, Y, Z) volumes, with their first axes multiplied by an (old size, new size) matrix each."""
    for axis in range(3):  # Each turn moves its axis to the end.
        volumes = volumes.movedim(-3, -1)
        volumes = volumes @ matrices[axis] if axis < len(matrices) else volumes
    return volumes


def blurred(volumes: Tensor, sigma: float, dims: int = 3) -> Tensor:
    return along_axes(volumes, [_gaussian(size, sigma) for size in volumes.shape[-3:][:dims]])


def band(volumes: Tensor, inside: Tensor, sigmas: tuple[float, float], dims: int = 3) -> Tensor:
    """The detail of (N, X, Y, Z) volumes between two blurs. It is 0 outside ``inside``, whose edge leaves no trace."""
    both = torch.cat([volumes * inside, inside[None].float()])
    fine, coarse = (x[:-1] / x[-1].clamp(1e-6) for x in (blurred(both, sigma, dims) for sigma in sigmas))
    return (fine - coarse) * inside


def relief(volume: Tensor, sigmas: tuple[float, float], dims: int) -> Tensor:
    """The detail between two blurs at an even contrast of about 1, which a change of intensities hardly alters."""
    detail = blurred(volume, sigmas[0], dims) - blurred(volume, sigmas[1], dims)
    energy = blurred(detail.square(), 4, dims)
    return detail * (energy + 0.1 * energy.mean(list(range(dims)), keepdim=True) + 1e-10).rsqrt()


def voxels(shape: torch.Size) -> Tensor:
    """(X, Y, Z, 3): the place of each voxel."""
    return torch.stack(torch.meshgrid(*(torch.arange(float(size)) for size in shape), indexing="ij"), -1)


def moved(points: Tensor, poses: Tensor) -> Tensor:
    return points @ poses[..., :3].mT + poses[..., None, :, 3]


def values_at(volumes: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The (N, ...) values of (N, X, Y, Z) volumes at (..., 3) places, and whether each place is inside."""
    grid = (2 * places + 1) / torch.tensor(volumes.shape[1:]) - 1
    found = F.grid_sample(
        volumes[None].permute(0, 1, 4, 3, 2), grid.reshape(1, 1, 1, -1, 3), padding_mode="border", align_corners=False
    )
    x, y, z = (grid.abs() <= 1).unbind(-1)
    return found.reshape(-1, *places.shape[:-1]), x & y & z


def with_slopes(volume: Tensor, dims: int) -> Tensor:
    """A volume and its gradient, as ``registered`` takes them."""
    slopes = (torch.gradient(volume, dim=axis)[0] if volume.shape[axis] > 1 else 0 * volume for axis in range(dims))
    return torch.stack([volume, *slopes])


def registered(field: Tensor, points: Tensor, wanted: Tensor, poses: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Gauss-Newton steps on many poses at once, so that a volume has the ``wanted`` values at ``points``.

    A block of points pulls the more, the better it already matches. So a pose spreads from one block over all that was
    copied, and the rest does not disturb it.

    Args:
        field: ``with_slopes`` of the volume's ``relief``.
        points: (poses, blocks, points, 3), around the origin.
        wanted: (poses, blocks, points), with NaN for points to pass over.

    Returns:
        The poses, and for each block Fisher's z of its correlation, times the root of the share of it that overlaps.
    """
    dims, known, wanted, poses = len(field) - 1, wanted.isfinite(), wanted.nan_to_num(), poses.clone()
    terms, columns = F.pad(points[..., :dims], (0, 1), value=1).flatten(1, 2).mT, [*range(dims), 3]
    for step in range(steps + 1):
        found, inside = values_at(field, moved(points.flatten(1, 2), poses).view(points.shape))
        inside &= known
        correlation = F.cosine_similarity(found[0] * inside, wanted * inside, dim=2).clamp(0, 0.99)
        evidence = correlation.atanh() * inside.float().mean(2).sqrt()
        if step == steps:
            break
        weight = inside * (evidence / evidence.amax(1, True).clamp(1e-6))[..., None] ** 2
        jacobian = ((found[1:] * weight).flatten(2).movedim(0, 1)[:, :, None] * terms[:, None]).flatten(1, 2)
        normal = jacobian @ jacobian.mT
        normal += torch.diag_embed(0.01 * normal.diagonal(dim1=1, dim2=2) + 0.1)
        change = torch.linalg.solve(normal, jacobian @ ((wanted - found[0]) * weight).flatten(1)[..., None])
        poses[:, :dims, columns] += 1.3 * change.view(-1, dims, dims + 1)  # Plain steps fall short while far off.
        left, scales, right = torch.linalg.svd(poses[:, :dims, :dims])
        poses[:, :dims, :dims] = left * scales.clamp(*_SCALES)[:, None] @ right
    return poses, evidence
