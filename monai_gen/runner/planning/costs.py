"""A stage's cost, and the meters that measure one."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from monai_gen.utils.devices import resident_bytes

_SAMPLING_SECONDS = 0.01
_QUICK_SECONDS = 3.0


@dataclass
class StageCost:
    """None is not known. Memory is the peak of the whole process while the stage runs.

    ``setup_seconds`` is the part of the time that does not grow with a trainer's steps, and ``step_seconds``
    is the mean of a step without its handlers.
    """

    name: str
    work: str = ""
    seconds: float | None = None
    host_bytes: int | None = None
    device_bytes: int | None = None
    disk_bytes: int | None = None
    out_of_memory: bool = False
    setup_seconds: float = 0.0
    step_seconds: float = 0.0

    def add_setup(self, seconds: float) -> None:
        self.seconds, self.setup_seconds = (self.seconds or 0) + seconds, self.setup_seconds + seconds


def now(device: torch.device) -> float:
    """The time once the device has done all that it was given."""
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).synchronize()
    return time.perf_counter()


def timed(action: Callable[[], object], device: torch.device, *, repeat: bool = False) -> float:
    """With ``repeat``, a quick action runs again, since much of its first run is setting up."""
    start = now(device)
    action()
    seconds = now(device) - start
    return timed(action, device) if repeat and seconds < _QUICK_SECONDS else seconds


def size_of(*paths: Path) -> int:
    return sum(file.stat().st_size for path in paths for file in path.rglob("*") if file.is_file())


@contextmanager
def recording_peaks(cost: StageCost, device: torch.device) -> Iterator[None]:
    done = threading.Event()

    def sample() -> None:
        while True:
            cost.host_bytes = max(cost.host_bytes or 0, resident_bytes())
            if device.type == "mps":
                cost.device_bytes = max(cost.device_bytes or 0, torch.mps.driver_allocated_memory())
            if done.wait(_SAMPLING_SECONDS):
                return

    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).empty_cache()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
        if device.type == "cuda":
            cost.device_bytes = torch.cuda.max_memory_reserved(device)
