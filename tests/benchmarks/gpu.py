"""Runs the GPU tests, times this package beside stock MONAI, and prints a Markdown table to paste.

python -m tests.benchmarks.gpu [TASK ...] [--sizes 256 512] [--minutes 10] [--device cuda]

Each side of a task is a process of its own, with a share of the time that is left. The exit status is not zero if a
test fails, or if one of our sides fails or disagrees with stock. Running out of memory or time is only reported.
"""

import argparse
import gc
import platform
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import monai
import psutil
import torch

from monai_gen.device_memory import is_out_of_memory
from monai_gen.devices import resolve_device, resolve_precision
from tests.benchmarks import workloads as work
from tests.benchmarks.speed import WARM_CALLS, measured
from tests.support import ROOT, relative_error

REFERENCE, NO_MEMORY, NO_TIME = "stock", "out of memory", "out of time"
LAYOUTS = {"ours, contiguous": torch.contiguous_format, "ours, channels-last": torch.channels_last_3d}


def both_layouts(workload):
    return {side: partial(workload, layout=layout) for side, layout in LAYOUTS.items()}


TASKS = {
    "decode": both_layouts(work.our_decode)
    | {REFERENCE: partial(work.stock_decode, windows=False), "stock, in windows": work.stock_decode},
    "step": both_layouts(work.our_step) | {REFERENCE: work.stock_step},
    "train": both_layouts(work.our_training) | {REFERENCE: work.stock_training},
}
TITLES = {"decode": "Decode", "step": "Sampling step", "train": "Training step"}
# Both sides round to 16 bits, in different types.
TOLERANCE = 0.1


def result_file(folder, task, side, size):
    return Path(folder, f"{task} {side} {size}.pt")


def measure_side(task, side, sizes, device, folder):
    """Leaves a file for each size as soon as it is done, so that running out of time loses only the larger ones."""
    for size in sizes:
        # A large decode is too long to repeat, and the smaller one has warmed the libraries up.
        warm_calls = WARM_CALLS.get(task, int(size == sizes[0]))
        try:
            figures, output = measured(
                TASKS[task][side]((size // 4,) * 3, device, "auto"), device, warm_calls=warm_calls
            )
            # An odd stride visits every position within a slab or a window.
            result = figures | {"sample": output.flatten()[:: output.numel() // 2**20 | 1].clone()}
        except Exception as error:
            result = {"failure": NO_MEMORY if is_out_of_memory(error) else f"failed: {error!r:.120}"}
        path = result_file(folder, task, side, size)
        torch.save(result, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
        gc.collect()
        torch.cuda.empty_cache()


def run_for(seconds, arguments):
    """The exit status and the last line printed. The status is None if the time ran out."""
    if seconds < 1:
        return None, NO_TIME
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    try:
        done = subprocess.run([sys.executable, "-m", *arguments], timeout=seconds, **options)
    except subprocess.TimeoutExpired:
        return None, NO_TIME
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    return done.returncode, (done.stdout.strip().splitlines() or [""])[-1]


def measure_all(tasks, sizes, device, deadline, folder):
    sides, results = [(task, side) for task in tasks for side in TASKS[task]], {}
    for done, (task, side) in enumerate(sides):
        print(f"{TITLES[task]}: {side}", file=sys.stderr, flush=True)
        # Twice an equal share, near enough: most sides need less, and one that hangs must leave time for the others.
        seconds = (deadline - time.monotonic()) * 2 / (len(sides) - done + 1)
        options = ["--device", str(device), "--side", side, "--folder", folder, "--sizes", *map(str, sizes)]
        status, _ = run_for(seconds, [__spec__.name, task, *options])
        missing = {"failure": NO_TIME if status is None else f"failed: exit status {status}"}
        for size in sizes:
            path = result_file(folder, task, side, size)
            results[task, size, side] = torch.load(path) if path.exists() else missing
    return results


def table(results):
    """Markdown lines, and whether our sides are sound. Speed-ups are over the quickest stock side that finished."""
    lines, sound = ["| Work | Side | Seconds | Speed-up | GiB | Error |", "|---" * 6 + "|"], True
    for task, size in dict.fromkeys(key[:2] for key in results):
        found = {key[2]: result for key, result in results.items() if key[:2] == (task, size)}
        stock = [result["seconds"] for side, result in found.items() if side not in LAYOUTS and "seconds" in result]
        reference = next((side for side in (REFERENCE, *LAYOUTS) if "sample" in found[side]), None)
        for side, result in found.items():
            if "failure" in result:
                cells = [result["failure"].replace("|", "/"), "", "", ""]
                sound &= side not in LAYOUTS or result["failure"] in (NO_MEMORY, NO_TIME)
            else:
                error = relative_error(result["sample"], found[reference or side]["sample"])
                sound &= side not in LAYOUTS or error < TOLERANCE
                speed_up = f"{min(stock) / result['seconds']:.2f}" if stock else ""
                shown = "" if reference is None else "reference" if side == reference else f"{error:.1e}"
                cells = [f"{result['seconds']:.3f}", speed_up, f"{result['memory']:.2f}", shown]
            lines.append(f"| {TITLES[task]}, {size}³ | {side} | {' | '.join(cells)} |")
    return lines, sound


def machine(device):
    name = f"{device.type} on {platform.machine()}"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, cuDNN {torch.backends.cudnn.version()}"
    return (
        f"{name}; {psutil.virtual_memory().total / 2**30:.0f} GiB on the host; torch {torch.__version__}, "
        f"MONAI {monai.__version__}; ours in {resolve_precision('auto', device)}."
    )


def main():
    started = time.monotonic() - (time.time() - psutil.Process().create_time())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 512], help="of the image; multiples of 32")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if set(options.tasks) - set(TASKS) or any(size < 32 or size % 32 for size in options.sizes):
        parser.error(f"The tasks are {', '.join(TASKS)}, and sizes are multiples of 32.")
    device, sizes = resolve_device(options.device), sorted(options.sizes)
    if options.side:
        return measure_side(options.tasks[0], options.side, sizes, device, options.folder)
    if device.type == "cpu" and options.device == "auto":
        sys.exit("There is no GPU here. To try the command, add --device cpu --sizes 32.")
    seconds = options.minutes * 60 - 5  # The rest is for printing.
    print("GPU tests", file=sys.stderr, flush=True)
    status, summary = run_for(seconds / 4, ["pytest", "-q", "-m", "gpu"])
    with tempfile.TemporaryDirectory() as folder:
        lines, sound = table(measure_all(options.tasks, sizes, device, started + seconds, folder))
    print(machine(device), f"GPU tests: {summary}", "", *lines, sep="\n")
    sys.exit(0 if sound and not status else 1)


if __name__ == "__main__":
    main()
