"""What the command for a GPU's owner makes of parts that fail."""

import time
from contextlib import suppress

import psutil
import pytest
import torch

from tests.benchmarks import gpu, gpu_busy, gpu_timing
from tests.benchmarks.processes import NO_TIME, run_for

CONTIGUOUS, CHANNELS_LAST = gpu_timing.LAYOUTS


def finished(seconds, sign=1):
    return {"seconds": seconds, "memory": 1.0, "sample": sign * torch.arange(9.0)}


@pytest.mark.parametrize(
    ("ours", "sound"), [(finished(2), True), (finished(2, -1), False), ({"failure": "failed: KeyError"}, False)]
)
def test_only_our_own_faults_are_fatal(ours, sound):
    sides = {CONTIGUOUS: finished(1), CHANNELS_LAST: ours, "stock": {"failure": gpu_timing.NO_MEMORY}}
    sides["stock, in windows"] = finished(4, -1)
    lines, verdict = gpu_timing.table({("decode", 512, side): result for side, result in sides.items()})
    assert verdict == sound
    assert "| 1.000 | 4.00 |" in lines[2] and "| stock | out of memory |" in lines[4]


def test_a_size_that_runs_out_of_memory_keeps_the_smaller_ones(monkeypatch, tmp_path):
    def workload(shape, device, precision):
        return lambda: torch.ones(4 if shape[0] == 8 else 2**60, dtype=torch.uint8)

    monkeypatch.setitem(gpu_timing.TASKS["step"], "stock", workload)
    gpu_timing.measure_side("step", "stock", [32, 64], torch.device("cpu"), tmp_path)
    small, large = (torch.load(gpu_timing.result_file(tmp_path, "step", "stock", size)) for size in (32, 64))
    assert small["sample"].sum() == 4 and large == {"failure": gpu_timing.NO_MEMORY}


def test_nothing_starts_after_the_deadline(tmp_path):
    results = gpu_timing.measure_task("step", [32], torch.device("cpu"), 0, tmp_path / "log")
    assert list(results.values()) == [{"failure": NO_TIME}] * 3


def test_a_process_that_runs_out_of_time_is_ended_with_its_children(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text(
        "import subprocess, sys\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'])\n"
        "print(child.pid)\n"
        "child.wait()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    log, wait, children = tmp_path / "log", psutil.Popen.wait, []

    def time_out_once_started(process, timeout=None):
        if timeout is None:
            return wait(process)
        while not log.read_text().endswith("\n"):
            time.sleep(0.01)
        children.append(psutil.Process(int(log.read_text())))
        raise psutil.TimeoutExpired(timeout)

    monkeypatch.setattr(psutil.Popen, "wait", time_out_once_started)
    assert run_for(60, ["hangs"], log) == NO_TIME
    with suppress(psutil.NoSuchProcess):
        for _ in range(500):
            if children[0].status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.01)
        pytest.fail("The child still runs.")


def test_a_process_that_fails_is_reported(tmp_path):
    assert run_for(60, ["no_such_module"], tmp_path / "log") == "failed with exit status 1"


@pytest.mark.parametrize("part", ["checks", "tests", "phantoms", "step"])
def test_a_part_that_runs_out_of_time_fails_the_command_and_no_file_is_lost(part, tmp_path):
    (tmp_path / "table.md").write_text("mine")
    assert gpu.main([part, "--minutes", "0.01", "--device", "cpu", "--output", str(tmp_path)]) == 1
    assert {path.read_text() == "mine" for path in tmp_path.rglob("table.md")} == {False, True}
    assert NO_TIME in (tmp_path / "table.md").read_text()


def test_the_users_settings_replace_the_commands_own(tmp_path):
    options = gpu.parse(["--data", str(tmp_path), "--device", "cpu", "--", "--preset", "medium", "--time_budget=5"])
    words = " ".join(gpu.command_for("data", options, tmp_path))
    assert words.endswith("--preset medium --time_budget=5") and "tiny" not in words and "max_steps" not in words


def test_training_alone_gets_eight_minutes_and_the_report_withholds_nothing(tmp_path):
    def words(part):
        options = gpu.parse([part, "--data", str(tmp_path), "--device", "cpu"])
        options.device = torch.device("cuda")
        return gpu.command_for(part, options, tmp_path)

    assert "--time_budget=8" in words("data") and "--withhold_copies=false" in words("report")


def test_a_target_is_met_only_against_the_quickest_stock_side():
    sides = {CONTIGUOUS: finished(1), CHANNELS_LAST: {"failure": NO_TIME}, "stock": finished(3)}
    results = {("volume", 512, side): own for side, own in (sides | {"stock, in windows": finished(9)}).items()}
    assert [row[2:] for row in gpu_timing.targets(results)] == [["3.00", False], ["not measured", False]]
    results["volume", 512, "stock"] = {"failure": gpu_timing.NO_MEMORY}
    assert gpu_timing.targets(results)[0][2:] == ["9.00", True]


def test_overlapping_kernels_count_once():
    assert gpu_busy.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def test_the_table_gathers_several_commands(tmp_path):
    for part in ("checks", "small"):
        gpu.main([part, "--minutes", "0.01", "--device", "cpu", "--output", str(tmp_path)])
    assert (tmp_path / "table.md").read_text().count(NO_TIME) == 2
