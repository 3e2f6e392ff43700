"""A GroupNorm that stays exact on channels-last volumes."""

import torch
from torch import Tensor, nn


class CentredGroupNorm(nn.GroupNorm):
    """PyTorch's channels-last CPU kernel takes the variance from raw float32 sums of squares, and loses three digits
    where a group's mean is large, as after MAISI's spacing embedding. In float32 this one subtracts the mean first."""

    def forward(self, input: Tensor) -> Tensor:
        exact = input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not exact or input.ndim != 5 or not self.affine:
            return super().forward(input)
        if torch.is_grad_enabled():
            # A shift changes neither the result nor its gradient, and PyTorch's kernel has a far quicker backward pass.
            return super().forward(input - self._group_mean(input.detach()))
        centred = input - self._group_mean(input)
        gain = (self._group_mean(centred * centred) + self.eps).rsqrt() * self.weight.view(-1, 1, 1, 1)
        return centred.mul_(gain).add_(self.bias.view(-1, 1, 1, 1))

    def _group_mean(self, values: Tensor) -> Tensor:
        """(B, C, 1, 1, 1), with each group's mean in all of its channels."""
        by_group = values.movedim(1, -1).flatten(1, 3).sum(1).unflatten(1, (self.num_groups, -1))
        means = by_group.mean(2, keepdim=True).expand_as(by_group) / values[0, 0].numel()
        return means.reshape(len(values), -1, 1, 1, 1)
