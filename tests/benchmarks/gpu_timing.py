"""The timings of ./gpu.sh: this package beside stock MONAI, with each side of a task in a process of its own."""

import gc
import sys
import time
from functools import partial
from pathlib import Path

import torch

from monai_gen.utils.device_memory import is_out_of_memory
from tests.benchmarks import workloads as work
from tests.benchmarks.processes import NO_TIME, run_for
from tests.benchmarks.speed import WARM_CALLS, measured
from tests.support import relative_error

REFERENCE, NO_MEMORY = "stock", "out of memory"
LAYOUTS = {"ours, contiguous": torch.contiguous_format, "ours, channels-last": torch.channels_last_3d}
COMPILED = "ours, compiled"
OURS = (*LAYOUTS, COMPILED)


def our_sides(workload):
    sides = {side: partial(workload, layout=layout) for side, layout in LAYOUTS.items()}
    return sides | {COMPILED: partial(workload, compile=True)}


TASKS = {
    "decode": our_sides(work.our_decode)
    | {REFERENCE: partial(work.stock_decode, windows=False), "stock, in windows": work.stock_decode},
    "step": our_sides(work.our_step) | {REFERENCE: work.stock_step},
    "train": our_sides(work.our_training) | {REFERENCE: work.stock_training},
    "volume": our_sides(work.our_volume)
    | {REFERENCE: partial(work.stock_volume, windows=False), "stock, in windows": work.stock_volume},
}
TITLES = {"decode": "Decode", "step": "Sampling step", "train": "Training step", "volume": "Mask to volume"}
# The speed-up that is aimed at, for a task and a size.
TARGETS = {("step", 256): 2, ("train", 256): 2, ("volume", 256): 4, ("volume", 512): 4}
# Both sides round to 16 bits, in different types.
TOLERANCE = 0.1


def result_file(folder, task, side, size):
    return Path(folder, f"{task} {side} {size}.pt")


def measure_side(task, side, sizes, device, folder):
    """Leaves a file for each size as soon as it is done, so that running out of time loses only the larger ones."""
    for size in sizes:
        # A large decode is too long to repeat, and the smaller one has warmed the libraries up.
        warm_calls = WARM_CALLS.get(task, int(size == sizes[0] or side == COMPILED))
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


def measure_task(task, sizes, device, seconds, log, *, compile=False):
    """The result for each (task, size, side). Compiling comes last, and so has all the time that is left."""
    deadline, results = time.monotonic() + seconds, {}
    stock = [side for side in TASKS[task] if side not in OURS]
    sides = [*stock, COMPILED] if compile else [*LAYOUTS, *stock]
    for done, side in enumerate(sides):
        # Twice an equal share, near enough: most sides need less, and one that hangs must leave time for the others.
        share = (deadline - time.monotonic()) * 2 / (len(sides) - done + 1)
        failure = run_for(share, [__spec__.name, task, side, device, log.parent, *sizes], log)
        for size in sizes:
            path = result_file(log.parent, task, side, size)
            results[task, size, side] = torch.load(path) if path.exists() else {"failure": failure}
    return results


def stock_seconds(found):
    """Of the quickest stock side that finished."""
    return min((own["seconds"] for side, own in found.items() if side not in OURS and "seconds" in own), default=None)


def targets(results):
    """For each of our sides that has one: its title, the target, the speed-up, and whether that is enough."""
    rows = []
    for (task, size, side), result in results.items():
        if side in OURS and (least := TARGETS.get((task, size))):
            stock = stock_seconds({key[2]: own for key, own in results.items() if key[:2] == (task, size)})
            ratio = stock / result["seconds"] if stock and "seconds" in result else 0
            measured = f"{ratio:.2f}" if ratio else "not measured"
            rows.append([f"{TITLES[task]}, {size}³, {side}", f"{least} times as fast", measured, ratio >= least])
    return rows


def table(results):
    """Markdown lines, and whether our sides are sound. Speed-ups are over the quickest stock side that finished."""
    lines, sound = ["| Work | Side | Seconds | Speed-up | GiB | Error |", "|---" * 6 + "|"], True
    for task, size in dict.fromkeys(key[:2] for key in results):
        found = {key[2]: result for key, result in results.items() if key[:2] == (task, size)}
        stock = stock_seconds(found)
        reference = next((side for side in (REFERENCE, *OURS) if "sample" in found.get(side, ())), None)
        for side, result in found.items():
            if "failure" in result:
                cells = [result["failure"].replace("|", "/"), "", "", ""]
                sound &= side not in OURS or result["failure"] in (NO_MEMORY, NO_TIME)
            else:
                error = relative_error(result["sample"], found[reference or side]["sample"])
                sound &= side not in OURS or error < TOLERANCE
                speed_up = f"{stock / result['seconds']:.2f}" if stock else ""
                shown = "" if reference is None else "reference" if side == reference else f"{error:.1e}"
                cells = [f"{result['seconds']:.3f}", speed_up, f"{result['memory']:.2f}", shown]
            lines.append(f"| {TITLES[task]}, {size}³ | {side} | {' | '.join(cells)} |")
    return lines, sound


def main(task, side, device, folder, *sizes):
    measure_side(task, side, [int(size) for size in sizes], torch.device(device), folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
