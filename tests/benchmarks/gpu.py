"""Checks, trains and times this package on a GPU, and writes what it finds to one folder. It needs no network.

./gpu.sh [PART ...] [--minutes 9.5] [--data LIST] [--output gpu_results] [-- PIPELINE SETTINGS]

  checks    a training step, its compiled form, loader workers, attention and streaming, each against a reference
  tests     the tests marked `gpu`, if pytest is installed
  phantoms  pipeline.yaml for a few steps, with loader workers
  data      training on --data, for eight minutes if it is the only part; settings after `--` go to this run
  report    samples and the report of that run, with the share of copies, of which none is withheld
  decode, step, train, volume    times at MAISI's size, beside stock MONAI; `volume` goes from a mask to an image
  small, medium                  the device's busy share while that preset trains, on --data or on phantoms

By default, all run but the last three, which each need a command of their own. table.md gathers the results of every
command that ran on the same machine into the same folder, and compares them with their targets.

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
from tests.support import ROOT, config_path, read_json

# The parts in their order, each with its share of the time. What one leaves over goes to those after it.
SHARES = {"checks": 6, "tests": 4, "phantoms": 4, "data": 12, "report": 4, "decode": 2, "step": 1, "train": 1}
SHARES |= (ON_REQUEST := {"volume": 8, "small": 4, "medium": 8})
ON_DATA = ("data", "report")
RESULTS = ("samples/contact_sheet.png", "report.html", "report.json")
# The rest of the data's share is for starting, and for a budget that is overrun.
TRAINING_SHARE, TRAINING_MINUTES = 0.85, 8
LEAST_BUSY, MOST_COPIES = 0.85, 0.05


def flags(options, **settings):
    own = {"device": options.device} | ({"compile": "true"} if options.compile else {})
    return [f"--{name}={value}" for name, value in (own | settings).items()]


def pipeline(options, **settings):
    return ["monai.bundle", "run", "--config_file", config_path("pipeline"), *flags(options, **settings)]


def data_settings(part, options):
    """They do not depend on how long earlier parts took, so that the same command continues a run."""
    settings = {"data": options.data, "output_dir": options.output / "run"}
    if part == "report":
        settings |= {"stages": "generate,evaluate", "withhold_copies": "false"}
    else:
        settings["stages"] = "autoencoder,diffusion,controlnet"
    if options.device.type == "cpu":
        return settings | {"max_steps": 10, "max_masks": 4}
    minutes = TRAINING_SHARE * options.minutes * SHARES[part] / sum(SHARES[own] for own in options.parts)
    return settings | ({"time_budget": min(round(minutes, 1), TRAINING_MINUTES)} if part == "data" else {})


def busy_settings(options):
    """A batch has at most as many samples as there are scans, so there are enough phantoms for the largest."""
    if options.device.type == "cpu":
        return {"num_phantoms": 3, "phantom_size": 16, "max_steps": 5, "num_workers": 0}
    return {"data": options.data} if options.data else {"num_phantoms": 76, "phantom_size": "96,64,96"}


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
        few = {"max_steps": 4, "num_phantoms": 8, "phantom_size": 32, "num_workers": 2}
        return pipeline(options, output_dir=scratch / "phantoms", **few)
    if part in ("small", "medium"):
        own = flags(options, preset=part, output_dir=scratch / part, **busy_settings(options))
        return ["tests.benchmarks.gpu_busy", scratch / f"{part}.json", *own]
    given = {word[2:].partition("=")[0] for word in options.settings if word.startswith("--")}
    given |= {"time_budget"} if "max_steps" in given else {"max_steps"} if "time_budget" in given else set()
    ours = {name: value for name, value in data_settings(part, options).items() if name not in given}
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


def busy_results(preset, found):
    lines = [f"| Training `{preset}` | Batch | Steps a second | Busy | GiB |", "|---" * 5 + "|"]
    lines += [
        f"| {stage} | {own['batch']} | {own['steps a second']:.1f} | {own['busy']:.0%} | {own['GiB']:.1f} |"
        for stage, own in found.items()
    ]
    least = min(own["busy"] for own in found.values())
    target = [f"Busy share of `{preset}`'s least busy stage", f"{LEAST_BUSY:.0%}", f"{least:.0%}", least >= LEAST_BUSY]
    return {"lines": lines, "targets": [target]}


def report_results(run):
    """Whether the anatomy is right is for a person to judge, from the contact sheet."""
    flagged = read_json(run / "report.json")["measures"].get("copies", {}).get("flagged")
    if flagged is None:
        return {"sound": False, "result": "failed; the report has no measure of copies"}
    count, budget = len(list(run.glob("samples/imagesTr/*.nii.gz"))), run / "records/time_budget.json"
    title = "Samples flagged as copies" + (
        f", after {read_json(budget)['minutes']:g} minutes" if budget.exists() else ""
    )
    target = [title, f"At most {MOST_COPIES:.0%}", f"{len(flagged)} of {count}", len(flagged) <= MOST_COPIES * count]
    return {"result": "passed; judge the anatomy in contact_sheet.png", "targets": [target]}


def run_part(part, options, seconds, log):
    """Whether the part is ``sound``, its ``result`` in words, and any ``lines`` of a table and ``targets``."""
    if part in gpu_timing.TASKS:
        found = gpu_timing.measure_task(part, options.sizes, options.device, seconds, log, compile=options.compile)
        measured, (lines, agree) = sum("seconds" in result for result in found.values()), gpu_timing.table(found)
        result = f"{'' if measured and agree else 'failed; '}{measured} of {len(found)} measured"
        return {
            "sound": bool(measured and agree),
            "result": result,
            "lines": lines,
            "targets": gpu_timing.targets(found),
        }
    if part == "tests" and not find_spec("pytest"):
        return {"sound": True, "result": "not run, since pytest is not installed"}
    failure = run_for(seconds, command_for(part, options, log.parent), log)
    outcome = {"sound": not failure, "result": failure or "passed"}
    if (busy := log.with_suffix(".json")).exists():
        outcome |= busy_results(part, read_json(busy)) | ({"targets": []} if failure else {})
    elif not failure and part == "report":
        outcome |= report_results(options.output / "run")
    elif not failure and part in ("checks", "tests"):
        outcome["result"] = log.read_text(errors="replace").strip().splitlines()[-1]
    return outcome


def table(heading, outcomes):
    lines = [heading, "", "| Part | Seconds | Result |", "|---|---|---|"]
    lines += [f"| {part} | {own['seconds']:.0f} | {own['result']} |" for part, own in outcomes.items()]
    if targets := [(part, target) for part, own in outcomes.items() for target in own.get("targets", ())]:
        lines += ["", "| Part | Measure | Target | Measured | Met |", "|---" * 5 + "|"]
        lines += [f"| {part} | {' | '.join(cells)} | {'yes' if met else 'no'} |" for part, (*cells, met) in targets]
    for own in outcomes.values():
        lines += ["", *own["lines"]] if "lines" in own else []
    return "\n".join(lines) + "\n"


def run_parts(options, deadline, scratch):
    """The table's text, and whether all is sound. The table is saved after each part, in case the command is killed."""
    folder, heading, all_sound = OutputFolder(options.output, keep_aside=True), machine(options.device), True
    saved = options.output.absolute() / "results.json"
    machines = read_json(saved) if saved.exists() and folder.has_written(saved) else {}
    outcomes = machines.setdefault(heading, {})
    print(heading, file=sys.stderr)
    for place, part in enumerate(options.parts):
        print(f"Running {part}.", file=sys.stderr, flush=True)
        start, log = time.monotonic(), scratch / f"{part}.txt"
        log.touch()
        # Up to twice its share: most parts need less, and one that hangs must leave time for the others.
        share = 2 * SHARES[part] / (SHARES[part] + sum(SHARES[later] for later in options.parts[place:]))
        outcome = run_part(part, options, (deadline - start) * share, log)
        if not outcome["sound"]:
            print(log.read_text(errors="replace")[-3000:], f"{part}: {outcome['result']}", sep="\n", file=sys.stderr)
        elif part == "report":
            for path in filter(Path.is_file, (options.output / "run" / name for name in RESULTS)):
                folder.write_bytes(path.name, path.read_bytes())
        all_sound &= outcome["sound"]
        outcomes[name := part + "_compiled" * options.compile] = outcome | {"seconds": time.monotonic() - start}
        folder.write_bytes(f"logs/{name}.txt", log.read_bytes())
        folder.write_json(saved, machines)
        folder.write_bytes("table.md", (text := table(heading, outcomes)).encode())
    return text, all_sound


def parse(words):
    parser = argparse.ArgumentParser("./gpu.sh", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all but volume, small and medium")
    parser.add_argument("--minutes", type=float, default=9.5, help="for the whole command; default: 9.5")
    parser.add_argument("--compile", action="store_true", help="train and time our side with torch.compile")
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
    if not options.data and (options.settings or set(ON_DATA) & set(options.parts)):
        parser.error("The parts `data` and `report`, and settings after `--`, need --data.")
    if options.data and not options.data.exists():
        parser.error(f"--data is {options.data}, which does not exist.")
    if any(word.startswith("--output_dir") for word in options.settings):
        parser.error("Use --output in place of --output_dir.")
    chosen = options.parts or SHARES.keys() - ON_REQUEST.keys() - set(() if options.data else ON_DATA)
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
