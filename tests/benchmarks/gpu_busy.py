"""The share of a training step's time in which the device computes, for each trainer of a preset's pipeline.

python -m tests.benchmarks.gpu_busy RESULT.json [the pipeline's flags, as --name=value]

Steps are first timed as they are. The profiler slows the host, so it only tells how long their kernels run.
"""

import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import monai_gen
from monai_gen.handlers import every_steps
from monai_gen.runner.planning.costs import now
from monai_gen.utils.files import write_json

TRAINERS = ("autoencoder", "diffusion", "controlnet")
# The least steps and seconds of each phase. Warming up must also use up what loader workers have read ahead.
PHASES = {"cuda": {"warm": (20, 2), "timed": (10, 5), "profiled": (5, 0.5)}}
PHASES["cpu"] = dict.fromkeys(PHASES["cuda"], (1, 0))


def covered(intervals):
    """The length of their union, since kernels on several streams overlap."""
    total, reached = 0, -float("inf")
    for start, end in sorted(intervals):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


class BusyShare:
    """Ends its trainer after a few seconds, and gives ``report`` the figures."""

    def __init__(self, report):
        self.report = report

    def attach(self, trainer):
        phases = self._phases(trainer)
        trainer.add_event_handler(every_steps(1), lambda: next(phases, None))

    def _phases(self, trainer):
        device = trainer.state.device

        def steps_of(phase):
            (least, seconds), start, count = PHASES[device.type][phase], now(device), 0
            while count < least or time.perf_counter() - start < seconds:
                yield
                count += 1
            return count, now(device) - start

        yield from steps_of("warm")
        steps, seconds = yield from steps_of("timed")
        with profile(activities=[getattr(ProfilerActivity, device.type.upper())]) as profiler:
            profiled, _ = yield from steps_of("profiled")
        kernels = [event.time_range for event in profiler.events() if is_work(event, device)]
        figures = {"batch": trainer.data_loader.batch_size, "steps a second": steps / seconds}
        figures["busy"] = covered((own.start, own.end) for own in kernels) / 1e6 / profiled * steps / seconds
        self.report(figures | {"GiB": torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else 0})
        trainer.terminate()


def is_work(event, device):
    """An annotation, such as the optimiser's, also spans the gaps between its kernels."""
    return event.device_type.name == device.type.upper() and not event.is_user_annotation


def main(result, *flags):
    found = {}

    def report(stage, figures):
        found[stage] = figures
        write_json(Path(result), found)
        torch.cuda.empty_cache()
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()

    handlers = {f"{stage}_handlers": [BusyShare(partial(report, stage))] for stage in TRAINERS}
    # Most of an autoencoder's steps have the discriminator. Copies would only lengthen the encoding.
    settings = {"stages": list(TRAINERS), "adversarial_start": 0, "augmented_copies": 0, "num_previews": 0}
    monai_gen.train(**settings | handlers | dict(flag[2:].split("=", 1) for flag in flags))


if __name__ == "__main__":
    main(*sys.argv[1:])
