"""How well a classifier tells two sets of scans apart, each given by its features: (scans, planes, slices, width)."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from monai_gen.metrics.intervals import Estimate, jackknife

_FOLDS = 5
# Of each feature's own variance. There are often fewer slices than features.
_SHRINKAGE = 0.5


def classifier_auc(first: Tensor, second: Tensor, groups: Sequence[Hashable] | None = None) -> Estimate | None:
    """The area under the ROC curve of a linear discriminant on scans that it was not fitted to. 0.5 is chance.

    Args:
        groups: one for each scan of both sets. A group stays in one fold: with a sample in one and the scan that gave
            its mask in another, the classifier would do worse than chance.

    Returns None if the sets are too small for five folds.
    """
    features = torch.cat([first, second]).double()
    is_first = torch.arange(len(features)) < len(first)
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups or range(len(features))))}
    folds = torch.tensor([numbers[group] % _FOLDS for group in groups or range(len(features))])
    if any(len(folds[own].unique()) < _FOLDS for own in (is_first, ~is_first)):
        return None
    scores = torch.zeros(len(features), dtype=torch.float64)
    for fold in range(_FOLDS):
        for plane in features.unbind(1):
            weights, middle = _discriminant(plane[is_first & (folds != fold)], plane[~is_first & (folds != fold)])
            scores[folds == fold] += (plane[folds == fold].mean(1) - middle) @ weights
    found = jackknife(_auc, scores[is_first], scores[~is_first], groups)
    return replace(found, low=found.low and max(found.low, 0.0), high=found.high and min(found.high, 1.0))


def _discriminant(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Fisher's direction for slices, and the point halfway between the sets."""
    rows = [scans.flatten(0, 1) for scans in (first, second)]
    means = [own.mean(0) for own in rows]
    covariance = (rows[0].T.cov() + rows[1].T.cov()) / 2
    covariance.diagonal().mul_(1 + _SHRINKAGE).add_(1e-9)
    return torch.linalg.solve(covariance, means[0] - means[1]), (means[0] + means[1]) / 2


def _auc(higher: Tensor, lower: Tensor) -> float:
    return float(stats.mannwhitneyu(np.asarray(higher), np.asarray(lower)).statistic) / (len(higher) * len(lower))
