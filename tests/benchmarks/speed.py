"""Times this package beside stock MONAI networks driven as MAISI drives them.

python -m tests.benchmarks.speed [TASK ...] [--repeats N] [--size 128] [--device cuda]

Every measurement is a process of its own, and the sides of a task take turns. Memory is the peak of anonymous memory,
or of GPU memory, over what the process held once its networks were built.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import torch

from monai_gen.inferers.streaming.layers import decoder_layers
from monai_gen.inferers.streaming.upsampling import is_worth_folding
from monai_gen.utils.devices import compute_dtype, resolve_device, resolve_precision
from monai_gen.weights.maisi.variants import VARIANTS
from tests.benchmarks import workloads as work
from tests.support import relative_error

our_image = partial(work.our_volume, image=True)
# Each side is a workload and a precision. Ratios are to the first side; errors to the last stock one.
TASKS = {
    "decode": {
        "stock windows": (work.stock_decode, "auto"),
        "stock whole": (partial(work.stock_decode, windows=False), "fp32"),
        "ours fp32": (partial(work.our_decode, limit=2), "fp32"),
        "ours auto": (partial(work.our_decode, limit=2), "auto"),
    },
    "step": {
        "stock fp32": (work.stock_step, "fp32"),
        "ours fp32": (work.our_step, "fp32"),
        "ours auto": (work.our_step, "auto"),
    },
    "train": {
        "stock fp32": (work.stock_training, "fp32"),
        "ours fp32": (work.our_training, "fp32"),
        "ours auto": (work.our_training, "auto"),
    },
    "activations": {
        "stock fp32": (partial(work.stock_training, keep_gradients=True), "fp32"),
        "ours fp32, checkpointing": (partial(work.our_training, keep_gradients=True, checkpointing=True), "fp32"),
    },
    "volume": {"stock as shipped": (work.stock_volume, "auto"), "ours auto": (work.our_volume, "auto")},
    "student": {
        "stock fp32": (work.stock_volume, "fp32"),
        "ours fp32": (work.our_volume, "fp32"),
        "student fp32": (work.student_volume, "fp32"),
    },
    "no_training": {
        "ours fp32": (our_image, "fp32"),
        "15 multistep": (partial(our_image, solver="multistep", num_steps=15), "fp32"),
        "10 tapered": (partial(our_image, solver="tapered", num_steps=10), "fp32"),
    },
    "large": {
        "ours at the size": (partial(work.our_decode, limit=1.5), "auto"),
        "ours at twice the size": (partial(work.our_decode, limit=1.5), "auto"),
    },
}
# These compute something else by design, and with random weights their error says nothing. sampling.py measures it.
APPROXIMATE = ("student", "multistep", "tapered")
# Short tasks are called once to warm up, and then this many times.
WARM_CALLS = {"step": 3, "train": 3, "activations": 1}


def latent_shape(task, side, size):
    length = size // 4 * (2 if "twice" in side else 1)
    return (length, length, length // 2) if task in WARM_CALLS else (length,) * 3


def timed(call, device):
    start = time.perf_counter()
    result = call()
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start, result


def anonymous_memory():
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def measured(call, device, *, warm_calls=0, interval=0.02):
    """The median seconds and the GiB of a call, and its first output. With ``warm_calls``, that call is not timed."""
    output = call().clone() if warm_calls else None
    on_gpu, finished = device.type == "cuda", threading.Event()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    readings = [torch.cuda.memory_allocated(device) if on_gpu else anonymous_memory()]

    def watch():
        while not on_gpu and not finished.wait(interval):
            readings.append(anonymous_memory())

    threading.Thread(target=watch, daemon=True).start()
    calls = [timed(call, device) for _ in range(warm_calls or 1)]
    finished.set()
    peak = (torch.cuda.max_memory_allocated(device) if on_gpu else max(readings)) - readings[0]
    figures = {"seconds": statistics.median(seconds for seconds, _ in calls), "memory": peak / 2**30}
    return figures, (calls[0][1] if output is None else output).float().cpu()


def measure(task, side, size, device, result_file):
    workload, precision = TASKS[task][side]
    call = workload(latent_shape(task, side, size), device, precision)
    interval = 0.002 if task == "activations" else 0.02
    figures, output = measured(call, device, warm_calls=WARM_CALLS.get(task, 0), interval=interval)
    torch.save(output, result_file)
    print(json.dumps(figures))


@torch.no_grad()
def convolution_peak(device, precision):
    """The best FLOP/s of a 128-channel 3x3x3 convolution."""
    size, options = 128 if device.type == "cuda" else 32, {"device": device, "dtype": compute_dtype(precision, device)}
    layer = torch.nn.Conv3d(128, 128, 3, **options).to(memory_format=torch.channels_last_3d)
    volume = torch.randn(1, 128, *[size + 2] * 3, **options).contiguous(memory_format=torch.channels_last_3d)
    return 2 * layer.weight.numel() * size**3 / min(timed(lambda: layer(volume), device)[0] for _ in range(15))


def decoder_flops(shape, device, precision):
    """The arithmetic that our decoder does, which folding cuts to a quarter in some layers."""
    total = 0
    for layer in decoder_layers(VARIANTS["rflow-ct"].networks["autoencoder"].architecture.skeleton()):
        shape = layer.output_shape(shape)
        folded = device.type == "cpu" and is_worth_folding(layer, compute_dtype(precision, device))
        total += 2 * layer.conv.weight.numel() * math.prod(shape) / (4 if folded else 1)
    return total


def report(task, options, device, peaks, folder):
    runs = {side: [] for side in TASKS[task]}
    for _ in range(options.repeats):
        for side, results in runs.items():
            arguments = [
                task,
                "--size",
                str(options.size),
                "--device",
                str(device),
                "--side",
                side,
                "--result",
                folder / side,
            ]
            # With this, freed tensors leave the process at once, so that its size follows the live ones.
            allocator = {"MALLOC_MMAP_THRESHOLD_": "65536"} if task == "activations" else {}
            done = subprocess.run(
                [sys.executable, "-m", __spec__.name, *arguments],
                capture_output=True,
                text=True,
                env=os.environ | allocator,
            )
            if done.returncode:
                print(f"  {side} failed: {done.stderr.strip().splitlines()[-1:]}")
            else:
                results.append(json.loads(done.stdout.splitlines()[-1]))
    medians = {
        side: {key: statistics.median(r[key] for r in found) for key in found[0]}
        for side, found in runs.items()
        if found
    }
    reference = next((side for side in reversed(medians) if side.startswith("stock")), None)
    agree = all(runs.values())
    print(f"{task}:")
    for side, median in medians.items():
        seconds, precision = median["seconds"], resolve_precision(TASKS[task][side][1], device)
        first, times = next(iter(medians.values())), [round(result["seconds"], 2) for result in runs[side]]
        line = f"  {side:26}{seconds:8.2f} s {first['seconds'] / seconds:6.2f}x {median['memory']:7.3f} GiB"
        if reference not in (None, side) and not any(word in side for word in APPROXIMATE):
            error = relative_error(torch.load(folder / side), torch.load(folder / reference))
            exact = precision == "fp32" and device.type == "cpu"
            agree &= side.startswith("stock") or error < (1e-4 if exact and task not in ("volume", "student") else 0.1)
            line += f"  error {error:.1e}"
        if task in ("decode", "large") and side.startswith("ours"):
            flops = decoder_flops(latent_shape(task, side, options.size), device, precision)
            line += f"  {flops / seconds / peaks[precision]:.0%} of peak"
        print(f"{line}  {times}", flush=True)
    return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--size", type=int, default=128, help="of the image, along an axis")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--result", help=argparse.SUPPRESS)
    options = parser.parse_args()
    device = resolve_device(options.device)
    if options.side:
        return measure(options.tasks[0], options.side, options.size, device, options.result)
    peaks = {
        precision: convolution_peak(device, precision) for precision in {"fp32", resolve_precision("auto", device)}
    }
    print(
        f"{device}, {torch.get_num_threads()} threads; convolution peak in GFLOP/s:",
        {k: round(v / 1e9) for k, v in peaks.items()},
    )
    with tempfile.TemporaryDirectory() as folder:
        failed = [task for task in options.tasks if not report(task, options, device, peaks, Path(folder))]
    sys.exit(f"A side failed, or outputs disagree, in: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
