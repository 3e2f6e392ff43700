"""Muon for convolutional networks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from monai_gen.errors import UserError
from monai_gen.utils.internals import add_all, copy_all, lerp_all, multiply_all

_SMALLEST_SIDE = 4
# Keller Jordan's quintic, which pushes every singular value towards 1 in five rounds.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5
# The root mean square of an update at a rate of 1, which is about AdamW's.
_UPDATE_SIZE = 0.2


def _inverse_roots(grams: Tensor) -> Tensor:
    """For each ``X @ X.T``, the matrix that turns ``X`` into roughly the ``U @ V.T`` of its SVD, by Newton-Schulz."""
    linear, cubic, quintic = _QUINTIC
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-24)[:, None, None]
    identity = torch.eye(grams.shape[1], device=grams.device)
    # Rounding could leave a negative eigenvalue, which the rounds would blow up.
    grams = (grams / squared_norms).add_(identity, alpha=1e-6)
    product = squared_norms.rsqrt() * identity
    for index in range(_ROUNDS):
        factor = torch.baddbmm(grams, grams, grams, beta=cubic, alpha=quintic).add_(identity, alpha=linear)
        product = factor.bmm(product)
        if index < _ROUNDS - 1:
            grams = factor.bmm(grams).bmm(factor)
    return product


def _wide(matrices: Tensor) -> Tensor:
    return matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices


def orthogonalize(stacks: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Write each matrix of the (count, rows, columns) stacks into ``results``, with all singular values about equal.

    The iteration runs on Gram matrices, so all matrices with the same shorter side share its products.
    """
    by_side = defaultdict(list)
    for stack, result in zip(stacks, results, strict=True):
        by_side[min(stack.shape[1:])].append((_wide(stack), _wide(result)))
    for pairs in by_side.values():
        roots = _inverse_roots(torch.cat([wide.bmm(wide.mT) for wide, _ in pairs]))
        for root, (wide, result) in zip(roots.split([len(wide) for wide, _ in pairs]), pairs, strict=True):
            result.baddbmm_(root, wide, beta=0, alpha=_UPDATE_SIZE * wide.shape[2] ** 0.5)


class _Packed:
    """Room for a value of each parameter in one buffer, so that one operator serves them all.

    Attributes:
        parts: a view in the shape and layout of each parameter.
        stacks: a (count, rows, columns) view of each group. Columns are in the order of memory, which does not matter.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]]) -> None:
        sizes = [len(group) * group[0].numel() for group in groups]
        self.buffer = groups[0][0].new_empty(sum(sizes))
        self.parts, self.stacks = list[Tensor](), list[Tensor]()
        for block, (first, *others) in zip(self.buffer.split(sizes), groups, strict=True):
            self.stacks.append(block.view(1 + len(others), len(first), -1))
            parts = block.view(-1, *first.shape)
            if first.stride(0) * len(first) == first.numel():  # A row is in one piece, as in a channels-last kernel.
                parts = parts.as_strided(parts.shape, (first.numel(), *first.stride()))
            self.parts += parts.unbind()


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for convolution kernels and weight matrices, and fused AdamW for the other parameters.

    ``torch.optim.Muon`` takes 2D parameters only. Updates are scaled to AdamW's usual size, so one rate serves both.
    Like PyTorch's fused optimisers, it takes a rate that is a tensor, and changes nothing while ``found_inf`` is 1.
    ``weight_decay`` shrinks the kernels and matrices alone.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float = 2e-3, *, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        self.matrix_decay = weight_decay
        trained = [parameter for parameter in params if parameter.requires_grad]
        super().__init__(trained, lr=lr, betas=(momentum, 0.99), weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        gradients: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                rows = len(parameter) if parameter.ndim > 1 else 1
                if min(rows, parameter.numel() // rows) >= _SMALLEST_SIDE and parameter.grad is not None:
                    alike[parameter.shape].append(parameter)
                    # AdamW passes over a parameter without a gradient.
                    gradients[parameter], parameter.grad = parameter.grad, None
            if alike:
                self._update(list(alike.values()), gradients, group["lr"], group["betas"][0])
        loss = super().step(closure)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return loss

    def _update(
        self, groups: list[list[Tensor]], gradients: dict[Tensor, Tensor], rate: float | Tensor, momentum: float
    ) -> None:
        parameters = [parameter for group in groups for parameter in group]
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state.update(step=torch.zeros((), device=parameter.device), momentum=torch.zeros_like(parameter))
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        directions, updates = _Packed(groups), _Packed(groups)
        copy_all(directions.parts, [gradients[parameter] for parameter in parameters])
        kept: float | Tensor = momentum
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            skipped = found_inf > 0
            directions.buffer.masked_fill_(skipped, 0)
            kept, rate = torch.where(skipped, 1.0, momentum), rate * ~skipped
        multiply_all(momenta, kept)
        add_all(momenta, directions.parts, 1 - momentum)
        lerp_all(directions.parts, momenta, momentum)
        orthogonalize(directions.stacks, updates.stacks)
        if self.matrix_decay:
            add_all(updates.parts, parameters, self.matrix_decay)
        updates.buffer.mul_(rate)
        add_all(parameters, updates.parts, -1)


def make_optimizer(name: str, params: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> torch.optim.Optimizer:
    """The optimiser that the ``optimizer`` setting names.

    Args:
        name: ``muon``, or ``adamw`` for PyTorch's fused AdamW.
        params: the parameters. Frozen ones are left out.
        lr: the learning rate.
        weight_decay: each step shrinks the weights by this share of the rate.

    Example::

        optimizer = make_optimizer("muon", unet.parameters(), 2e-3)
    """
    if name == "muon":
        return Muon(params, lr, weight_decay=weight_decay)
    if name != "adamw":
        raise UserError(f"optimizer is '{name}'. Use muon or adamw.")
    trained = [parameter for parameter in params if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr, (0.9, 0.99), weight_decay=weight_decay, fused=True)
