"""Ranks under ``torchrun``. Every function also works in a single process."""

import gc
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# Ranks wait for each other while one encodes or samples its last large volume.
_TIMEOUT = timedelta(hours=3)


def is_active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_active() else 0


def world_size() -> int:
    return dist.get_world_size() if is_active() else 1


def is_main() -> bool:
    return rank() == 0


def start(device: torch.device) -> None:
    """Join the process group that ``torchrun`` describes, if there is one: NCCL on GPUs, gloo elsewhere."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_active():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)


def barrier() -> None:
    if is_active():
        dist.barrier()


def stop() -> None:
    if is_active():
        dist.barrier()
        dist.destroy_process_group()
        # A gloo thread that frees its last tensors while Python is exiting aborts the process. Let it finish first.
        gc.collect()
        time.sleep(1)


def shard(items: Sequence[T]) -> list[T]:
    """This rank's share. Shares may differ in length; none overlap."""
    return list(items[rank() :: world_size()])


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if not is_active():
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_main(action: Callable[[], T]) -> T:
    """Run ``action`` on rank 0 while the others wait, and give them all its result."""
    results: list[Any] = gather(action() if is_main() else None)
    return results[0]


def highest(value: int, device: torch.device) -> int:
    """The maximum of ``value`` over the ranks: a cheap way to agree on a flag."""
    if not is_active():
        return value
    tensor = torch.tensor(value, device=device)
    dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
    return int(tensor)
