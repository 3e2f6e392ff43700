"""How alike the members of a set are."""

from collections.abc import Sequence

from torch import Tensor

from monai_gen.metrics.fidelity import ssim


def _shared_box(first: Tensor, second: Tensor) -> tuple[slice, ...]:
    points = (first.isfinite() & second.isfinite()).nonzero()
    return tuple(slice(int(low), int(high) + 1) for low, high in zip(points.amin(0), points.amax(0), strict=True))


def neighbour_ssim(thumbnails: Sequence[Tensor]) -> list[float]:
    """The SSIM of the first thumbnail with the second, the third with the fourth, and so on, where both have voxels.

    No scan is in two pairs, so the values are independent.
    """
    values = []
    for index in range(1, len(thumbnails), 2):
        first, second = thumbnails[index - 1], thumbnails[index]
        box = _shared_box(first, second)
        values.append(float(ssim(first[box][None, None], second[box][None, None])))
    return values
