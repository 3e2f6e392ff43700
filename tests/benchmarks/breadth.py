"""Times every feature from the command line and from Python, on a small input and on one ten times as large.

python -m tests.benchmarks.breadth [NAME ...] [--cpu-time] [--jobs 2] [--folder FOLDER]

Importing MONAI takes longer than most of these, so it is timed once, as `start`. Every other command runs in a fork of
a process that has imported MONAI and nothing of this package. Python's calls follow the small command in its fork, so
they are warm. It needs Linux.
"""

import argparse
import multiprocessing
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import monai.bundle  # noqa: F401
import torch
from filelock import FileLock

from tests.benchmarks.features import FEATURES, Inputs

GROWTH = 10
FORK = multiprocessing.get_context("fork")
HEADINGS = ("Feature", "Small input", "Command, s", "Python, s", "Start-up, s", "Growth", "Peak, MiB")


def cpu_time():
    return sum(os.times()[:4])


def timed(clock, call, *args, **kwargs):
    start = clock()
    call(*args, **kwargs)
    return clock() - start


def forked(log, call, *args):
    with ProcessPoolExecutor(1, FORK, initializer=_write_to, initargs=(log,)) as pool:
        return pool.submit(call, *args).result()


def _write_to(log):
    with log.open("ab") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)


def settings_of(name, inputs):
    feature = FEATURES[name]
    with FileLock(inputs.root / "lock"):  # Features share their inputs.
        return [feature.settings(inputs, size) for size in (feature.size, GROWTH * feature.size)]


def arguments(feature, settings, output):
    flags = [word for key, value in (settings | {feature.output: output}).items() for word in (f"--{key}", str(value))]
    return ["run", "--config_file", str(feature.files), *flags]


def run_command(feature, settings, output):
    before, sys.argv = sys.argv, ["monai.bundle", *arguments(feature, settings, output)]
    runpy.run_module("monai.bundle", run_name="__main__", alter_sys=True)
    sys.argv = before


def measure(name, clock, root, first, later):
    """The seconds and MiB of the command with the settings ``first``, and the seconds of Python with each ``later``."""
    feature = FEATURES[name]
    with tempfile.TemporaryDirectory(dir=root) as folder:
        outputs = (Path(folder, f"Dataset00{number}_Out") for number in range(1, 4))
        if feature.configs:
            seconds = timed(clock, run_command, feature, first, next(outputs))
        else:
            seconds = timed(clock, feature.from_python, next(outputs), **first)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return seconds, peak, [timed(clock, feature.from_python, next(outputs), **own) for own in later]


def feature_row(name, clock, root):
    feature, apart = FEATURES[name], partial(forked, root / "log.txt")
    small, large = apart(settings_of, name, Inputs(root))
    cold, small_peak, python = apart(measure, name, clock, root, small, [small, large] if feature.configs else [small])
    cold_large, large_peak, _ = apart(measure, name, clock, root, large, [])
    start_up = cold - python[0]
    python = python if feature.configs else [*python, cold_large - start_up]
    return (
        f"`{name}`",
        f"{feature.size:,} {feature.units}",
        f"{cold:.1f} / {cold_large:.1f}" if feature.configs else "",
        f"{python[0]:.1f} / {python[1]:.1f}",
        f"{start_up:.1f}",
        f"{python[1] / python[0]:.1f}",
        f"{small_peak:.0f} / {large_peak:.0f}",
    )


def start_row(clock, root):
    """New interpreters, from their start to their exit."""
    settings = forked(root / "log.txt", settings_of, "generate", Inputs(root))[0]
    model, mask = settings["model_dir"], min(settings["masks"].iterdir())
    with tempfile.TemporaryDirectory(dir=root) as folder, (root / "log.txt").open("ab") as log:
        words = ["-m", "monai.bundle", *arguments(FEATURES["generate"], settings | {"masks": mask}, f"{folder}/a")]
        code = f"import monai_gen; monai_gen.load('{model}', num_steps=2).generate('{mask}').save('{folder}/b')"
        run = partial(timed, clock, subprocess.run, stdout=log, stderr=log, check=True)
        bare, command, python = (run([sys.executable, *own]) for own in (["-c", "import monai"], words, ["-c", code]))
    return "`start`", "A new process for 1 mask", f"{command:.1f}", f"{python:.1f}", f"{bare:.1f} for MONAI", "", ""


def row_of(name, clock, root):
    return start_row(clock, root) if name == "start" else feature_row(name, clock, root)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["start", *FEATURES], help=", ".join(["start", *FEATURES]))
    parser.add_argument("--cpu-time", action="store_true", help="give CPU seconds, for a machine that is not idle")
    parser.add_argument("--jobs", type=int, default=2, help="features that run at once, on one thread each")
    parser.add_argument("--folder", type=Path, help="keeps the inputs for the next run, and the log")
    options = parser.parse_args()
    if unknown := set(options.names) - {"start", *FEATURES}:
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    clock, failed = cpu_time if options.cpu_time else time.perf_counter, []
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(options.jobs, FORK) as pool:
        (root := (options.folder or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        rows = {name: pool.submit(row_of, name, clock, root) for name in options.names}
        for name, row in rows.items():
            if error := row.exception():
                failed.append(f"{name} failed: {str(error.__cause__ or error)[-1500:]}")
            else:
                print(f"| {' | '.join(row.result())} |", flush=True)
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
