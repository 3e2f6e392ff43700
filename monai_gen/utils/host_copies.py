"""Values that the host uploaded, which it can look at again without waiting for the device."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from monai_gen.utils.internals import version_of

_SOURCES = WeakTensorKeyDictionary()


def with_host_copy(tensor: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
    """Note that ``make_copy`` gives the tensor's values on the host, until the tensor is changed in place."""
    if not (tensor.is_cpu or tensor.is_inference()):
        _SOURCES[tensor] = version_of(tensor), make_copy
    return tensor


def uploaded(tensor: Tensor, upload: Callable[[Tensor], Tensor]) -> Tensor:
    """``upload(tensor)``, with ``tensor`` as its copy on the host."""
    return with_host_copy(upload(tensor), lambda: tensor) if tensor.is_cpu else upload(tensor)


def _source_of(tensor: Tensor) -> Callable[[], Tensor] | None:
    version, make_copy = _SOURCES.get(tensor, (None, None))
    return make_copy if make_copy and version == version_of(tensor) else None


def derived(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """``change(tensor)``, which has a copy on the host if ``tensor`` does. ``change`` must work on both devices."""
    changed, make_copy = change(tensor), _source_of(tensor)
    return changed if make_copy is None else with_host_copy(changed, lambda: change(make_copy()))


def on_host(tensor: Tensor) -> Tensor:
    """The tensor's values on the host, for reading only. It waits for the device only if there is no copy."""
    make_copy = _source_of(tensor)
    return tensor.cpu() if make_copy is None else make_copy()
