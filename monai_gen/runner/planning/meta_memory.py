"""The peak memory of a computation on a CUDA GPU, counted on meta tensors, which have shapes and no values."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from monai_gen.utils.internals import TorchDispatchMode, tensors_in

# What CUDA's autocast does to the operators that hold nearly all of these networks' memory.
_REDUCED = {torch.conv3d, torch.conv_transpose3d, F.linear, F.scaled_dot_product_attention}
_FULL = {F.group_norm, F.layer_norm, F.interpolate}


class _CudaAutocast(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _REDUCED or function in _FULL:
            dtype = self.dtype if function in _REDUCED else torch.float32
            args = [x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
        if function is F.scaled_dot_product_attention:
            # The fused kernel keeps its inputs and output, and never the matrix of scores.
            query, key, value = args[:3] or [kwargs[name] for name in ("query", "key", "value")]
            return query * (key * value).mean(-2, keepdim=True)
        return function(*args, **(kwargs or {}))


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if id(storage) not in given:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def peak_bytes(forward: Callable[[], Tensor], dtype: torch.dtype, *, backward: bool) -> int:
    """Of the tensors that ``forward`` makes under autocast to ``dtype``, and of its gradients. Not of its weights."""
    with torch.device("meta"), torch.set_grad_enabled(backward), _Allocations() as counted, _CudaAutocast(dtype):
        loss = forward().float().square().mean()
        if backward:
            # Given a tensor, backward would leave the autocast mode, which checkpointed blocks need to run again.
            torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
    return counted.peak
