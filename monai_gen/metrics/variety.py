"""How alike the members of a set are."""

from collections.abc import Iterable

from torch import Tensor

from monai_gen.metrics.fidelity import ssim


def _shared_box(first: Tensor, second: Tensor) -> tuple[slice, ...]:
    points = (first.isfinite() & second.isfinite()).nonzero()
    return tuple(slice(int(low), int(high) + 1) for low, high in zip(points.amin(0), points.amax(0), strict=True))


def neighbour_ssim(thumbnails: Iterable[Tensor], *, spatial_dims: int = 3) -> list[float]:
    """The SSIM of the first thumbnail with the second, the third with the fourth, and so on, where both have voxels.

    No scan is in two pairs, so the values are independent.
    """
    values, queue = [], iter(thumbnails)
    for first, second in zip(queue, queue, strict=False):
        box = _shared_box(first, second)
        values.append(float(ssim(first[box][None, None], second[box][None, None], spatial_dims=spatial_dims)))
    return values
