"""How much memory an accelerator has to spare, and how running out of memory shows."""

import torch

from monai_gen.utils.devices import free_memory_gb

_GIB = 2**30
# The rest is for the allocator's fragments and for other processes.
DEFAULT_SHARE = 0.8
_ASSUMED_GB = 4.0
_HOST_MESSAGES = ("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory")
# PyTorch's own allocator raises OutOfMemoryError; the driver and the libraries below it raise plain RuntimeErrors.
_DEVICE_MESSAGES = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "Invalid buffer size")


def free_device_memory_gb(device: torch.device | str) -> float | None:
    """GiB that this process could still allocate there. None for a CPU, and for a device that cannot say."""
    device = torch.device(device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) / _GIB
    if device.type == "mps":
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0) / _GIB
    return None


def default_device_memory_gb(device: torch.device | str) -> float:
    """What ``device_memory_gb=None`` means at this moment: most of what is free, or 4 on a device that cannot say."""
    free = free_device_memory_gb(device)
    if free is None:
        return _ASSUMED_GB
    if torch.device(device).type == "mps":
        free = min(free, free_memory_gb() / 2)  # It is the host's memory, whose other half memory_limit_gb may take.
    return max(round(free * DEFAULT_SHARE, 1), 0.1)


def is_out_of_host_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, _HOST_MESSAGES)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on the host or on any device."""
    return isinstance(error, torch.OutOfMemoryError) or is_out_of_host_memory(error) or _says(error, _DEVICE_MESSAGES)


def _says(error: BaseException, messages: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(message in str(error) for message in messages)
