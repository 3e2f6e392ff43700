"""Checks, trains and times this package on a GPU, and writes what it finds to one folder. It needs no network.

./gpu.sh [PART ...] [--minutes 10] [--data LIST] [--output gpu_results] [-- PIPELINE SETTINGS]

  checks    a training step, its compiled form, loader workers, attention and streaming, each against a reference
  tests     the tests marked `gpu`, if pytest is installed
  phantoms  pipeline.yaml for a few steps, with loader workers
  data      pipeline.yaml on --data, with its report; settings after `--` go to this run
  decode, step, train    times at MAISI's size, beside stock MONAI

Without a GPU, every part runs on the CPU at a small size. The exit status is not zero if a part fails or runs out of
time. A timing need only measure something, since its largest sizes are there to find the limit.
"""

import argparse
import platform
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import monai
import psutil
import torch

from monai_gen.errors import UserError
from monai_gen.utils.devices import resolve_device, resolve_precision
from monai_gen.utils.output_folder import OutputFolder
from tests.benchmarks import gpu_timing
from tests.benchmarks.processes import run_for
from tests.support import ROOT, config_path

# The parts in their order, each with its share of the time. What one leaves over goes to those after it.
SHARES = {"checks": 6, "tests": 4, "phantoms": 4, "data": 16, "decode": 2, "step": 1, "train": 1}
RESULTS = ("samples/contact_sheet.png", "report.html", "report.json")
# The rest of the data's share is for checking and encoding the scans, sampling and the report.
TRAINING_SHARE = 0.5


def pipeline(options, **settings):
    flags = {"device": options.device, "num_workers": 2} | settings
    return ["monai.bundle", "run", "--config_file", config_path("pipeline"), *(f"--{k}={v}" for k, v in flags.items())]


def data_settings(options):
    """They do not depend on how long earlier parts took, so that the same command continues a run."""
    settings = {"data": options.data, "output_dir": options.output / "run"}
    if options.device.type == "cpu":
        return settings | {"preset": "tiny", "max_steps": 10, "max_masks": 4}
    minutes = options.minutes * SHARES["data"] / sum(SHARES[part] for part in options.parts)
    return settings | {"preset": "small", "time_budget": round(TRAINING_SHARE * minutes, 1)}


def gpu_test_files():
    """Collecting the others could need the optional extras."""
    return [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text("utf-8")]


def command_for(part, options, scratch):
    if part == "checks":
        return ["tests.devices.checks", options.device]
    if part == "tests":
        own = ["-c", ROOT / "setup.cfg", "-p", "no:cacheprovider"]
        return ["pytest", "-q", *own, "--slow", "-m", "gpu", *gpu_test_files()]
    if part == "phantoms":
        return pipeline(options, output_dir=scratch / "phantoms", max_steps=4, num_phantoms=8, phantom_size=32)
    given = {word[2:].partition("=")[0] for word in options.settings if word.startswith("--")}
    given |= {"time_budget"} if "max_steps" in given else {"max_steps"} if "time_budget" in given else set()
    ours = {name: value for name, value in data_settings(options).items() if name not in given}
    return [*pipeline(options, **ours), *options.settings]


def machine(device):
    name = f"{device.type} on {platform.machine()}"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, cuDNN {torch.backends.cudnn.version()}"
    return (
        f"{name}; {psutil.virtual_memory().total / 2**30:.0f} GiB on the host; torch {torch.__version__}, "
        f"MONAI {monai.__version__}; ours in {resolve_precision('auto', device)}."
    )


def run_part(part, options, seconds, log, timings):
    """Returns whether the part is sound, and what to say of it. A timing adds its results to ``timings``."""
    if part in gpu_timing.TASKS:
        found = gpu_timing.measure_task(part, options.sizes, options.device, seconds, log)
        timings |= found
        measured = sum("seconds" in result for result in found.values())
        sound = measured > 0 and gpu_timing.table(found)[1]
        return sound, f"{'' if sound else 'failed; '}{measured} of {len(found)} measured"
    if part == "tests" and not find_spec("pytest"):
        return True, "not run, since pytest is not installed"
    if failure := run_for(seconds, command_for(part, options, log.parent), log):
        return False, failure
    return True, log.read_text(errors="replace").strip().splitlines()[-1] if part in ("checks", "tests") else "passed"


def run_parts(options, deadline, scratch):
    """The table's text, and whether all is sound. The table is saved after each part, in case the command is killed."""
    folder, timings, all_sound = OutputFolder(options.output, keep_aside=True), {}, True
    rows = [machine(options.device), "", "| Part | Seconds | Result |", "|---|---|---|"]
    print(rows[0], file=sys.stderr)
    for place, part in enumerate(options.parts):
        print(f"Running {part}.", file=sys.stderr, flush=True)
        start, log = time.monotonic(), scratch / f"{part}.txt"
        log.touch()
        # Up to twice its share: most parts need less, and one that hangs must leave time for the others.
        share = 2 * SHARES[part] / (SHARES[part] + sum(SHARES[later] for later in options.parts[place:]))
        sound, result = run_part(part, options, (deadline - start) * share, log, timings)
        if not sound:
            print(log.read_text(errors="replace")[-3000:], f"{part}: {result}", sep="\n", file=sys.stderr)
        elif part == "data":
            for path in filter(Path.is_file, (options.output / "run" / name for name in RESULTS)):
                folder.write_bytes(path.name, path.read_bytes())
        all_sound &= sound
        rows.append(f"| {part} | {time.monotonic() - start:.0f} | {result} |")
        text = "\n".join([*rows, "", *(gpu_timing.table(timings)[0] if timings else [])]).rstrip() + "\n"
        folder.write_bytes(f"logs/{log.name}", log.read_bytes())
        folder.write_bytes("table.md", text.encode())
    return text, all_sound


def parse(words):
    parser = argparse.ArgumentParser("./gpu.sh", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--minutes", type=float, default=10, help="for the whole command; default: 10")
    parser.add_argument("--data", type=Path, help="a data list or folder to train and report on")
    parser.add_argument("--output", type=Path, default=Path("gpu_results"), help="default: gpu_results")
    parser.add_argument("--sizes", type=int, nargs="+", help="of the timed images; default: 256 512, or 32 on a CPU")
    parser.add_argument("--device", default="auto")
    end = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:end], argparse.Namespace(settings=words[end + 1 :]))
    if set(options.parts) - set(SHARES) or any(size < 32 or size % 32 for size in options.sizes or ()):
        parser.error(f"The parts are {', '.join(SHARES)}, and sizes are multiples of 32.")
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be above 0.")
    if not options.data and (options.settings or "data" in options.parts):
        parser.error("The part `data`, and settings after `--`, need --data.")
    if options.data and not options.data.exists():
        parser.error(f"--data is {options.data}, which does not exist.")
    if any(word.startswith("--output_dir") for word in options.settings):
        parser.error("Use --output in place of --output_dir.")
    chosen = set(options.parts or SHARES) - {"data"} | ({"data"} if options.data else set())
    options.parts, options.device = [part for part in SHARES if part in chosen], resolve_device(options.device)
    options.sizes = sorted(options.sizes or ([32] if options.device.type == "cpu" else [256, 512]))
    return options


def main(words):
    started = time.monotonic() - (time.time() - psutil.Process().create_time())
    options = parse(words)
    if options.device.type == "cpu":
        print("No GPU is in use, so every part runs on the CPU at a small size.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        text, sound = run_parts(options, started + options.minutes * 60 - 5, Path(scratch))
    print(text)
    print(f"The results are in {options.output}.", file=sys.stderr)
    return 0 if sound else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        sys.exit(str(error))
