"""Estimates with 95% intervals. The unit that varies is always a scan."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import stats
from torch import Tensor

_JACKKNIFE_GROUPS = 8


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


def share_of(flags: Iterable[bool]) -> Estimate:
    """Wilson's interval."""
    values = [bool(flag) for flag in flags]
    low, high = stats.binomtest(sum(values), len(values)).proportion_ci(method="wilson")
    return Estimate(sum(values) / len(values), float(low), float(high), len(values))


def jackknife(statistic: Callable[[Tensor, Tensor], float], first: Tensor, second: Tensor) -> Estimate:
    """A statistic of two sets, with the spread that leaving out a group of scans from both gives.

    A bootstrap would repeat scans, which itself raises a distance between sets.
    """
    smallest = min(len(first), len(second))
    groups = min(_JACKKNIFE_GROUPS, smallest) if smallest > 2 else 0
    partial = [
        statistic(*(scans[np.arange(len(scans)) % groups != group] for scans in (first, second)))
        for group in range(groups)
    ]
    error = math.sqrt((groups - 1) * np.var(partial)) if groups else 0.0
    return _around(statistic(first, second), error, len(first), groups - 1)
