"""Averages that leave padding out."""

from torch import Tensor


def masked_mean(values: Tensor, valid: Tensor | None = None) -> Tensor:
    """Each sample's mean of (B, C, ...) over the voxels where ``valid`` (B, 1, ...) is 1; 0 if there are none."""
    values = values.float()
    if valid is None:
        return values.flatten(1).mean(1)
    return (values * valid).flatten(1).sum(1) / (valid.flatten(1).sum(1) * values.shape[1]).clamp(min=1)
