"""What the command for a GPU's owner makes of sides that fail."""

import time

import pytest
import torch

from tests.benchmarks import gpu

CONTIGUOUS, CHANNELS_LAST = gpu.LAYOUTS


def finished(seconds, sign=1):
    return {"seconds": seconds, "memory": 1.0, "sample": sign * torch.arange(9.0)}


@pytest.mark.parametrize(
    ("ours", "sound"), [(finished(2), True), (finished(2, -1), False), ({"failure": "failed: KeyError"}, False)]
)
def test_only_our_own_faults_are_fatal(ours, sound):
    sides = {CONTIGUOUS: finished(1), CHANNELS_LAST: ours, "stock": {"failure": gpu.NO_MEMORY}}
    sides["stock, in windows"] = finished(4, -1)
    lines, verdict = gpu.table({("decode", 512, side): result for side, result in sides.items()})
    assert verdict == sound
    assert "| 1.000 | 4.00 |" in lines[2] and "| stock | out of memory |" in lines[4]


def test_a_size_that_runs_out_of_memory_keeps_the_smaller_ones(monkeypatch, tmp_path):
    def workload(shape, device, precision):
        return lambda: torch.ones(4 if shape[0] == 8 else 2**60, dtype=torch.uint8)

    monkeypatch.setitem(gpu.TASKS["step"], "stock", workload)
    gpu.measure_side("step", "stock", [32, 64], torch.device("cpu"), tmp_path)
    small, large = (torch.load(gpu.result_file(tmp_path, "step", "stock", size)) for size in (32, 64))
    assert small["sample"].sum() == 4 and large == {"failure": gpu.NO_MEMORY}


def test_nothing_starts_after_the_deadline(tmp_path):
    results = gpu.measure_all(["step"], [32], torch.device("cpu"), time.monotonic(), str(tmp_path))
    assert list(results.values()) == [{"failure": gpu.NO_TIME}] * 3
