"""Muon for convolutional networks."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from monai_gen.errors import UserError

_SMALLEST_SIDE = 4
# Keller Jordan's quintic, which pushes every singular value towards 1 in five rounds.
_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalized(matrices: Tensor) -> Tensor:
    """For each of (count, rows, columns), roughly the ``U @ V.T`` of its SVD, by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    linear, cubic, quintic = _QUINTIC
    # Each round multiplies by a polynomial in the small Gram matrix, so the long side is touched only twice.
    identity = torch.eye(wide.shape[1], device=wide.device)
    # Rounding could leave a negative eigenvalue, which the rounds would blow up.
    gram, product = wide @ wide.mT + 1e-6 * identity, identity
    for _ in range(5):
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic) + linear * identity
        product, gram = factor @ product, factor @ gram @ factor
    wide = product @ wide
    return wide.mT if tall else wide


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for convolution kernels and weight matrices, and fused AdamW for the other parameters.

    ``torch.optim.Muon`` takes 2D parameters only. Updates are scaled to AdamW's usual size, so one rate serves both.
    """

    def __init__(self, params: Iterable[Tensor], lr: float = 2e-3, *, momentum: float = 0.9) -> None:
        trained = [parameter for parameter in params if parameter.requires_grad]
        super().__init__(trained, lr=lr, betas=(momentum, 0.99), weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        gradients: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                matrix_like = parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= _SMALLEST_SIDE
                if matrix_like and parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
                    # AdamW passes over a parameter without a gradient.
                    gradients[parameter], parameter.grad = parameter.grad, None
            for parameters in by_shape.values():
                self._update(parameters, [gradients[p] for p in parameters], group["lr"], group["betas"][0])
        loss = super().step(closure)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return loss

    def _update(self, parameters: list[Tensor], gradients: list[Tensor], rate: float, momentum: float) -> None:
        """Parameters of one shape share their matrix products."""
        directions = []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            state = self.state[parameter]
            if not state:
                state.update(step=torch.zeros((), device=parameter.device), momentum=torch.zeros_like(parameter))
            ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - momentum), momentum)
            directions.append(ahead.movedim(1, -1).flatten(1))  # A view, for channels-last kernels.
        for parameter, matrix in zip(parameters, orthogonalized(torch.stack(directions)), strict=True):
            target = parameter.movedim(1, -1)
            target.add_(matrix.reshape(target.shape), alpha=-rate * 0.2 * max(matrix.shape) ** 0.5)


def make_optimizer(name: str, params: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    """The optimiser that the ``optimizer`` setting names, without weight decay.

    Args:
        name: ``muon``, or ``adamw`` for PyTorch's fused AdamW.
        params: the parameters. Frozen ones are left out.
        lr: the learning rate.

    Example::

        optimizer = make_optimizer("muon", unet.parameters(), 2e-3)
    """
    if name == "muon":
        return Muon(params, lr)
    if name != "adamw":
        raise UserError(f"optimizer is '{name}'. Use muon or adamw.")
    return torch.optim.AdamW([p for p in params if p.requires_grad], lr, (0.9, 0.99), weight_decay=0.0, fused=True)
