"""Every use of a private part of PyTorch, Ignite or MONAI. Look here first when one of them is upgraded."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
Module = TypeVar("Module", bound=nn.Module)


def cpu_computes_in_bf16() -> bool:
    # PyTorch's public mkldnn test also passes on CPUs that only emulate bf16, more slowly than float32.
    return torch.cpu._is_avx512_bf16_supported()


def multiply_all(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiply in place, with one kernel launch on a GPU."""
    torch._foreach_mul_(list(tensors), factor)


def add_all(tensors: Sequence[Tensor], others: Sequence[Tensor], factor: float = 1.0) -> None:
    torch._foreach_add_(list(tensors), list(others), alpha=factor)


def copy_all(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(tensors), list(sources))


def lerp_all(tensors: Sequence[Tensor], towards: Sequence[Tensor], weight: float | Tensor) -> None:
    if not isinstance(weight, Tensor) or weight.is_cpu:
        torch._foreach_lerp_(list(tensors), list(towards), float(weight))
        return
    # With a weight that is on the device, PyTorch's own would launch a kernel for each of the tensors.
    moves = torch._foreach_sub(list(towards), list(tensors))
    multiply_all(moves, weight)
    add_all(tensors, moves)


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def version_of(tensor: Tensor) -> int:
    """A count that grows with each change in place."""
    return tensor._version


def with_unrelated_sizes() -> AbstractContextManager:
    """A block in which the compiler does not take sizes that happen to be equal to be always so."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def twin_of(module: Module) -> Module:
    """New layer objects with the very same parameters, buffers and hooks, also after either has moved to a device."""
    twin = copy.copy(module)
    twin._modules = {name: None if child is None else twin_of(child) for name, child in module._modules.items()}
    return twin


def frozen_twin_of(module: Module) -> Module:
    """New layer objects in evaluation mode, whose weights do not train. They share memory until either side moves."""
    twin = copy.copy(module)
    twin._modules = {name: None if child is None else frozen_twin_of(child) for name, child in module._modules.items()}
    twin._parameters = {
        name: nn.Parameter(value.detach(), requires_grad=False) if value is not None and value.requires_grad else value
        for name, value in module._parameters.items()
    }
    twin._buffers, twin.training = dict(module._buffers), False
    return twin


@contextmanager
def forward_hook(module: nn.Module, hook: Callable[..., Any]) -> Iterator[None]:
    """``register_forward_hook`` for a block. That one counts its hooks in a global, which splits a compiled graph."""
    hooks: Any = module._forward_hooks
    module._forward_hooks = {**hooks, -1: hook}  # The compiler cannot change that dictionary in place.
    try:
        yield
    finally:
        module._forward_hooks = hooks


def add_residuals_out_of_place(unet: Any) -> None:
    """MAISI's U-Net adds a ControlNet's residuals to tensors that its own backward pass needs. Make it copy them."""
    if hasattr(unet, "_apply_down_blocks"):
        unet._apply_down_blocks = partial(_down_blocks_with_residuals, unet)


def _down_blocks_with_residuals(unet: Any, h: Tensor, emb: Tensor, context: Any, residuals: Any) -> Any:
    h, skips = type(unet)._apply_down_blocks(unet, h, emb, context, None)
    if residuals is None:
        return h, skips
    skips = [skip + residual for skip, residual in zip(skips, residuals, strict=True)]
    return skips[-1], skips  # In place, the last residual also reaches the middle block.


def restart_loader(engine: Any) -> None:
    """Make an Ignite engine's next run take a new iterator from its loader."""
    engine._dataloader_iter = engine._init_iter = None


def mark_uninitialized(workflow: Any) -> None:
    """Leave the workflow as ``ConfigWorkflow``'s own constructor does."""
    workflow._is_initialized = False


def callers(kind: type[T] | tuple[type[T], ...]) -> Iterator[T]:
    """The objects of these classes whose methods are running, innermost first. A config has no name for its parser."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), kind):
            yield caller
        frame = frame.f_back


def settle_buckets(model: Any) -> None:
    """Give a ``DistributedDataParallel`` its final buckets before the first step, by a backward pass that is dropped.

    It regroups them after its first pass. Three or more ranks then add in another order than in a resumed run.
    """
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    with torch.enable_grad():
        torch.stack([own.sum().float() for own in model.parameters() if own.requires_grad]).sum().backward()
    model.reducer._rebuild_buckets()
    model.zero_grad()


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()
