"""Estimates with 95% intervals. The unit that varies is a patient, where groups of scans are given."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats
from torch import Tensor

_JACKKNIFE_PARTS = 8


@dataclass(frozen=True)
class Estimate:
    """``low`` and ``high`` are None where there are too few scans for an interval."""

    value: float
    low: float | None
    high: float | None
    count: int


def _around(value: float, error: float, count: int, freedom: int) -> Estimate:
    if freedom < 1:
        return Estimate(float(value), None, None, count)
    margin = stats.t.ppf(0.975, freedom) * error
    return Estimate(float(value), float(value - margin), float(value + margin), count)


def _finite(values: Iterable[float]) -> np.ndarray:
    return np.array([float(value) for value in values if math.isfinite(value)])


def _squared_error(values: np.ndarray) -> float:
    return values.var(ddof=1) / len(values) if len(values) > 1 else 0.0


def mean_of(values: Iterable[float]) -> Estimate | None:
    """Student's interval, over the values that are finite."""
    x = _finite(values)
    return _around(x.mean(), _squared_error(x) ** 0.5, len(x), len(x) - 1) if len(x) else None


def difference_of(values: Iterable[float], baseline: Iterable[float]) -> Estimate | None:
    """The difference of two independent means, with the smaller set's degrees of freedom."""
    x, y = _finite(values), _finite(baseline)
    if not len(x) or not len(y):
        return None
    error = (_squared_error(x) + _squared_error(y)) ** 0.5
    return _around(x.mean() - y.mean(), error, len(x), min(len(x), len(y)) - 1)


def ratio_of(values: Iterable[float], baseline: Iterable[float]) -> Estimate | None:
    """The ratio of two means over the same scans, by the delta method."""
    x, y = _finite(values), _finite(baseline)
    if not y.any():
        return None
    ratio = x.mean() / y.mean()
    return _around(ratio, _squared_error(x - ratio * y) ** 0.5 / y.mean(), len(x), len(x) - 1)


def share_of(flags: Iterable[bool], groups: Sequence[Hashable] | None = None) -> Estimate:
    """Wilson's interval. With ``groups``, it is as wide as if each group were one observation."""
    values = [bool(flag) for flag in flags]
    share, count, z = sum(values) / len(values), len(set(groups)) if groups else len(values), stats.norm.ppf(0.975)
    middle, margin = share + z**2 / (2 * count), z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    low, high = np.clip(np.array([middle - margin, middle + margin]) / (1 + z**2 / count), 0, 1).round(12).tolist()
    return Estimate(share, low, high, count)


def jackknife(
    statistic: Callable[[Tensor, Tensor], float],
    first: Tensor,
    second: Tensor,
    groups: Sequence[Hashable] | None = None,
) -> Estimate:
    """A statistic of two sets, with the spread that leaving out a part of both gives.

    A bootstrap would repeat scans, which itself raises a distance between sets.

    Args:
        groups: one for each scan of both sets. Within a set, a group's scans are left out together.
    """
    keys = groups or range(len(first) + len(second))
    numbers = [_numbered(keys[: len(first)]), _numbered(keys[len(first) :])]
    counts = [int(own.max()) + 1 for own in numbers]
    parts = min(_JACKKNIFE_PARTS, *counts) if min(counts) > 2 else 0
    partial = [statistic(first[numbers[0] % parts != n], second[numbers[1] % parts != n]) for n in range(parts)]
    error = math.sqrt((parts - 1) * np.var(partial)) if parts else 0.0
    return _around(statistic(first, second), error, counts[0], parts - 1)


def _numbered(keys: Sequence[Hashable]) -> np.ndarray:
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys])
