"""How well a score tells the patients who trained a model from others, and a score that needs only its samples."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from monai_gen.metrics.intervals import Estimate, share_of

# Of a volume's variance. A flatter block is mostly noise, and so counts for less.
_FLAT = 0.02


def area_under_curve(members: Sequence[float], others: Sequence[float], confidence: float = 0.95) -> Estimate:
    """The chance that a member scores above another patient. ``count`` is the size of the smaller set.

    The interval is Newcombe's score interval. Unlike a bootstrap's, it stays wide when few patients separate fully.
    """
    m, n = len(members), len(others)
    area, true = float(stats.mannwhitneyu(members, others).statistic) / (m * n), np.linspace(0, 1, 10_001)
    spread = 1 + ((m + n) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    margins = stats.norm.ppf((1 + confidence) / 2) * np.sqrt(true * (1 - true) * spread / (m * n))
    plausible = [area, *true[np.abs(true - area) <= margins].round(4).tolist()]
    return Estimate(area, min(plausible), max(plausible), min(m, n))


def hit_rate(members: Sequence[float], others: Sequence[float], false_alarms: float = 0.01) -> Estimate:
    """The share of members above the lowest score that at most ``false_alarms`` of the others exceed.

    The interval also allows for where that threshold truly lies, between two of the others' scores. At 1%, fewer than
    368 others cannot bound it from above, so the interval then starts at 0.
    """
    thresholds = np.array([np.inf, *np.sort(others)[::-1], -np.inf])
    fewest, most = map(int, stats.binom.interval(0.95, len(others), false_alarms))
    ranks = int(false_alarms * len(others)) + 1, fewest, most + 1
    found, lower, upper = (share_of(np.greater(members, thresholds[rank])) for rank in ranks)
    return Estimate(found.value, lower.low, upper.high, len(members))


def local_likeness(scans: Tensor, samples: Iterable[Tensor], block: Sequence[int], reach: Sequence[int]) -> Tensor:
    """For each scan, how much better the best sample matches each of its blocks than the average sample does.

    Taking the average away keeps a typical scan, which every sample resembles, from passing for a member.

    Args:
        scans: (N, X, Y, Z), in whole blocks. Each sample is on the same grid.
        reach: the number of voxels by which a block may move along each axis.
    """
    wanted = torch.stack([_blocks(scan, block, (0, 0, 0))[:, 0] for scan in scans], dim=1)
    best, total, count = torch.full(wanted.shape[:2], -torch.inf), torch.zeros(wanted.shape[:2]), 0
    for sample in samples:
        match = (wanted @ _blocks(sample, block, reach).mT).amax(2).atanh()
        best, total, count = torch.maximum(best, match), total + match, count + 1
    weights = wanted.square().sum(2)
    return (weights * (best - total / count)).sum(0) / weights.sum(0).clamp(min=1e-9)


def _blocks(volume: Tensor, block: Sequence[int], reach: Sequence[int]) -> Tensor:
    """(blocks, shifts, voxels), scaled so that the product of two is their correlation."""
    scaled = (volume - volume.mean()) / volume.std().clamp(min=1e-9)
    windows = F.pad(scaled[None], [side for far in reversed(reach) for side in (far, far)], mode="replicate")[0]
    for axis, (size, far) in enumerate(zip(block, reach, strict=True)):
        windows = windows.unfold(axis, size + 2 * far, size)
    for axis, size in enumerate(block, start=3):
        windows = windows.unfold(axis, size, 1)
    rows = windows.flatten(6).flatten(3, 5).flatten(0, 2)
    rows = rows - rows.mean(2, keepdim=True)
    return rows / (rows.norm(dim=2, keepdim=True).square() + _FLAT * rows.shape[2]).sqrt()
