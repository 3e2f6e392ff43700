"""The ``device`` and ``precision`` settings, and how much memory there is to use."""

import ctypes
import logging
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from monai_gen.errors import UserError
from monai_gen.utils.internals import cpu_computes_in_bf16
from monai_gen.utils.tf32 import without_tf32

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_reusing = False
_GROUP_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}
_ATTENTION_KERNELS = [
    SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE,
]  # fmt: skip


def choose_device(device: str | torch.device | None, precision: str) -> tuple[torch.device, str]:
    """Resolve a run's ``device`` and ``precision``, and tell the user what they are."""
    chosen = resolve_device(device)
    precision = resolve_precision(precision, chosen)
    if int(os.environ.get("RANK", 0)) == 0:
        name = f" ({torch.cuda.get_device_name(chosen)})" if chosen.type == "cuda" else ""
        logger.info("Running on %s%s in %s, with PyTorch %s.", chosen, name, precision, torch.__version__)
    return chosen, precision


def resolve_device(device: str | torch.device | None = None) -> torch.device:
    """The named device, or the best one present. A bare ``cuda`` is this rank's GPU.

    ``auto`` refuses an NVIDIA GPU that PyTorch cannot use, since the CPU would take days where that takes hours.
    """
    if device in (None, "auto"):
        has_cuda = torch.cuda.is_available() or _nvidia_gpus()
        device = "cuda" if has_cuda else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        chosen = torch.device(device)
        if chosen.type == "cuda" and chosen.index is None:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        # A build that has no kernels for a GPU can still allocate on it, so one kernel is run there.
        torch.ones(1, device=chosen) if chosen.type == "cuda" else torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(_why_unavailable(str(device), error)) from error
    return chosen


def _nvidia_gpus() -> list[str]:
    """The names of those that the driver lists, unless ``CUDA_VISIBLE_DEVICES`` hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return []
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [line.partition(": ")[2].partition(" (UUID")[0] for line in listing.splitlines() if line.startswith("GPU ")]


def _why_unavailable(device: str, error: Exception) -> str:
    cause = str(error).partition("\n")[0].rstrip(".")
    wrong_build = not torch.cuda.is_available() or "no kernel image" in cause
    if device.startswith("cuda") and wrong_build and (gpus := _nvidia_gpus()):
        return (
            f"This machine has an NVIDIA GPU ({gpus[0]}), but PyTorch {torch.__version__} cannot use it: {cause}. "
            "Install a build that fits the GPU and its driver: `pip install --force-reinstall torch --index-url "
            "https://download.pytorch.org/whl/cu126`, or cu130 for a Blackwell or newer GPU. To use the CPU instead, "
            "set device to cpu."
        )
    return f"device '{device}' is not available here: {cause}. Use 'auto', 'cpu' or a GPU that exists."


def resolve_precision(precision: str, device: torch.device) -> str:
    """``auto`` becomes ``bf16`` where the hardware computes in it, ``fp16`` on other CUDA GPUs, and else ``fp32``.

    Apple's GPUs get ``fp32``: which of their kernels work in a reduced precision varies with macOS and PyTorch.
    """
    if precision == "auto":
        return "bf16" if _has_native_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    if precision not in _DTYPES:
        raise UserError(f"precision is '{precision}'. Use auto, fp32, bf16 or fp16.")
    return precision


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):  # The test asks about the current GPU.
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_computes_in_bf16()


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    return _DTYPES[resolve_precision(precision, device)]


class _Autocast(torch.autocast):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        reduced = dtype != torch.float32
        super().__init__(device.type, dtype=dtype if reduced else None, enabled=reduced)
        self._target, self._scopes = device, ExitStack()

    def __enter__(self) -> Any:
        self._scopes.enter_context(without_tf32(self._target))
        return super().__enter__()

    def __exit__(self, *error: Any) -> Any:
        with self._scopes:
            return super().__exit__(*error)


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """PyTorch's autocast in this precision. What stays in float32 within it is real float32, never TF32."""
    return _Autocast(device, compute_dtype(precision, device))


def without_cudnn_attention() -> AbstractContextManager:
    """Within the block, attention takes any kernel but cuDNN's, which is PyTorch's first choice on an H100.

    Its backward pass gives NaN when the number of tokens is 64 over a multiple of 128 (pytorch/pytorch#196678).
    """
    return sdpa_kernel(_ATTENTION_KERNELS)


def uploads_in_background(device: torch.device) -> bool:
    """Whether a copy there may be left in flight. MPS would read the source later, when it may have been freed."""
    return device.type not in ("cpu", "mps")


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``, without waiting for the work that the device has queued."""
    if not (tensor.is_cpu and uploads_in_background(device)):
        return tensor.to(device)
    if device.type == "cuda" and not tensor.is_pinned():
        tensor = tensor.contiguous().pin_memory()  # From pageable memory, the driver may wait after all.
    return tensor.to(device, non_blocking=True)


def free_memory_gb() -> float:
    """This process's share of the host's free memory in GiB, within its container's, cluster job's and own limits."""
    shared = min([psutil.virtual_memory().available, *(limit - resident_bytes() for limit in _group_limits())])
    free = min([shared / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), *_room_under_own_limits()])
    return max(round(free / 2**30, 1), 0.2)


def _group_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits, in bytes, of this process's control groups. Many clusters still have those of version 1."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in _GROUP_LIMITS:
                group = root / "sys/fs/cgroup" / controllers / name.lstrip("/")
                for limit in (folder / _GROUP_LIMITS[controllers] for folder in (group, *group.parents)):
                    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
                        yield int(text)


def _room_under_own_limits() -> Iterator[int]:
    """The bytes that ``ulimit -v`` and ``ulimit -d`` leave."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


@contextmanager
def reusing_freed_memory(device: torch.device) -> Iterator[None]:
    """On a CPU, keep freed tensors' memory for the next step, as PyTorch's caching allocator does on a GPU.

    glibc hands large blocks back to the system, and every step then pays a page fault for each 4 KB of them.
    """
    global _reusing
    if _reusing or device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    _reusing = True
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # The highest values that glibc reaches by itself.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        release_freed_memory()
        _reusing = False


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def release_freed_memory(above: float = 0) -> None:
    """Hand back what ``reusing_freed_memory`` has kept, if the process has grown past ``above`` bytes."""
    if _reusing and resident_bytes() > above:
        ctypes.CDLL(None).malloc_trim(0)
