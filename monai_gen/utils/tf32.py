"""Keeping float32 at its full 24 bits on NVIDIA's GPUs, where cuDNN by default rounds it to TF32's 11."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch


def without_tf32(device: torch.device) -> AbstractContextManager:
    """Within the block, float32 convolutions and products on ``device`` are exact. The settings are then restored."""
    return _tf32_off() if device.type == "cuda" else nullcontext()


@contextmanager
def _tf32_off() -> Iterator[None]:
    """PyTorch has a switch for each operator, and refuses to read its older switches while the two sets disagree."""
    backends: Any = torch.backends
    switches = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]
    with ExitStack() as restore:
        for switch in switches:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
