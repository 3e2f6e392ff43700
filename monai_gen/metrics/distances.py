"""Distances between two sets of scans, each given by its features: (scans, slices, width)."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from torch import Tensor


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to all the slices. It is biased upwards, and more so for small sets.

    The trace of the covariances' root is the nuclear norm of their factors' product. Unlike the matrix root that
    MONAI's ``FIDMetric`` takes, that stays real and fast with fewer slices than features.
    """
    rows = [features.flatten(0, -2).double() for features in (first, second)]
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in rows)
    gap = (rows[0].mean(0) - rows[1].mean(0)).square().sum()
    return max(float(gap + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()), 0.0)


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """The unbiased squared MMD with KID's cubic kernel. Slices of one scan are never paired: they are alike."""

    def by_scan(a: Tensor, b: Tensor) -> Tensor:
        b = b.double()
        return torch.stack([((b @ scan.double().T / a.shape[-1] + 1) ** 3).mean((1, 2)) for scan in a])

    def within(features: Tensor) -> Tensor:
        kernel = by_scan(features, features)
        return (kernel.sum() - kernel.trace()) / (len(kernel) * (len(kernel) - 1))

    return float(within(first) + within(second) - 2 * by_scan(first, second).mean())


def mean_over_planes(
    distance: Callable[[Tensor, Tensor], float], first: Tensor, second: Tensor, planes: Sequence[int] = ()
) -> float:
    """A distance's mean over ``planes``, by default all, for features that are (scans, planes, slices, width)."""
    return fmean(distance(first[:, plane], second[:, plane]) for plane in planes or range(first.shape[1]))


def covered(real: Tensor, others: Tensor, neighbours: int = 3) -> Tensor:
    """For each real scan, whether one of ``others`` is nearer than its ``neighbours``-th real neighbour.

    The mean is the coverage of Naeem et al., 2020. Each scan's features are flattened into one vector.
    """
    real, others = real.flatten(1).float(), others.flatten(1).float()
    radii = torch.cdist(real, real).kthvalue(min(neighbours + 1, len(real)), dim=1).values
    return torch.cdist(real, others).amin(1) < radii
