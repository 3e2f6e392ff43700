"""Runs functions in a process that has the `sim` device. Registering it cannot be undone, so pytest's own never does.

A function is sent by name, so it must be at the top level of its module. It imports ``tests.devices.simdevice`` and
``tests.devices.device_rules`` in its body. Its arguments, result and exception are pickled: return plain values.
"""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch


def reset_counts():
    """Start counting from here. What is on the device stays in ``live``, and so in ``peak``."""
    from tests.devices import device_rules, simdevice

    gc.collect()
    live = simdevice.counts["live"]
    for counter in (simdevice.counts, simdevice.sync_sites, device_rules.faults):
        counter.clear()
    simdevice.counts.update(live=live, peak=live)


def _call(function, args, kwargs):
    from tests.devices import simdevice

    reset_counts()
    torch.manual_seed(0)
    compute, capacity, checks = simdevice.compute, simdevice.capacity, list(simdevice.checks)
    try:
        return function(*args, **kwargs)
    finally:
        simdevice.compute, simdevice.capacity, simdevice.checks[:] = compute, capacity, checks


@contextmanager
def sim_process():
    """Yields ``call(function, *args, **kwargs)``. Each call starts with fresh counts and the device's defaults."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        yield lambda function, /, *args, **kwargs: pool.submit(_call, function, args, kwargs).result()
