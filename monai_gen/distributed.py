"""Ranks under ``torchrun``. Every function also works in a single process."""

import gc
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from monai_gen.utils.internals import default_store

T = TypeVar("T")

# Ranks wait for each other while one validates or checks its last large volume.
_TIMEOUT = timedelta(hours=3)
_BEAT_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 0.5
_IS_ALONE = ContextVar("is_alone", default=False)


def is_active() -> bool:
    return dist.is_available() and dist.is_initialized() and not _IS_ALONE.get()


@contextmanager
def alone() -> Iterator[None]:
    """A block in which this rank acts as a single process, so that it never waits for another."""
    token = _IS_ALONE.set(True)
    try:
        yield
    finally:
        _IS_ALONE.reset(token)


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
        _host_group.cache_clear()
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


@cache
def _host_group(world: Any) -> Any:
    """The group for the hosts' own values. Through NCCL, each of those would wait for all that the GPU has queued."""
    return world if "gloo" in dist.get_backend() else dist.new_group(backend="gloo", timeout=_TIMEOUT)


def highest(value: int) -> int:
    """The maximum of ``value`` over the ranks: a cheap way to agree on a flag. It does not involve the device."""
    if not is_active():
        return value
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
    return int(tensor)


def keep_highest(tensor: torch.Tensor) -> None:
    """Set a tensor on the device to its maximum over the ranks. On a GPU the host does not wait for it."""
    if is_active():
        dist.all_reduce(tensor, op=dist.ReduceOp.MAX)


class Counters:
    """Counts by name, which ranks change without waiting for each other. Without a ``store`` they are this rank's."""

    def __init__(self, store: Any = None) -> None:
        self._store, self._own = store, Counter[str]()

    def add(self, name: str, amount: int = 1) -> int:
        """The count after adding."""
        if self._store is not None:
            return self._store.add(name, amount)
        self._own[name] += amount
        return self._own[name]


@contextmanager
def at_own_pace() -> Iterator[Counters]:
    """A block that all ranks enter and leave together, and in which they share only the counters that it yields.

    A rank waits at its end for as long as another is alive in it, where a barrier would time out.
    """
    if not is_active():
        yield Counters()
        return
    counters = Counters(dist.PrefixStore(on_main(lambda: f"monai_gen/{uuid.uuid4().hex}"), default_store()))
    left = threading.Event()

    def beat() -> None:
        while not left.wait(_BEAT_SECONDS):
            counters.add("beats")

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield counters
    finally:
        left.set()
        heart.join()
    counters.add("left")
    _wait_for_the_others(counters)
    barrier()  # The rank that serves the store must not exit while another still reads it.


def _wait_for_the_others(counters: Counters) -> None:
    beats, heard_at, pause = 0, time.monotonic(), 0.005
    while missing := world_size() - counters.add("left", 0):
        if (now := counters.add("beats", 0)) != beats:
            beats, heard_at = now, time.monotonic()
        elif time.monotonic() - heard_at > _TIMEOUT.total_seconds():
            raise RuntimeError(f"{missing} rank(s) have given no sign of life for {_TIMEOUT}. See their logs.")
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))


def on_main_at_length(action: Callable[[], T]) -> T:
    """``on_main`` for an action that may take longer than ranks wait in a collective call."""
    with at_own_pace():
        result: Any = action() if is_main() else None
    return on_main(lambda: result)


def enlist(name: str) -> Callable[[], bool]:
    """Note that this rank takes part in ``name``. Returns a test, for after the next collective call, that all do."""
    if not is_active():
        return lambda: True
    store, keys = default_store(), [f"monai_gen/enlisted/{name}/{other}" for other in range(world_size())]
    store.set(keys[rank()], "")
    return lambda: store.check(keys)
