"""Finds the work that ranks wait on, in a short pipeline under ``torchrun`` on the CPU.

python -m tests.benchmarks.rank_waits NEW_FOLDER [--ranks 3]

Each rank notes the CPU time that it has used whenever the ranks meet. With a device each, all would wait there for the
busiest. A row is a place where they meet: how often, the busiest rank's seconds, and a rank's mean idle seconds.
"""

import argparse
import inspect
import json
import os
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch.distributed as dist
from ignite.engine import Events

from monai_gen.engines.workflow import JobEngine
from tests.support import QUICK, launcher, read_json, run_config, run_process

SETTINGS = QUICK | {"num_phantoms": 18, "phantom_size": 32, "num_samples": 12, "max_steps": 20, "num_previews": 2}


class Meetings:
    def __init__(self):
        self.seen, self.jobs, self._left_at = [], Counter(), time.process_time()

    def noting(self, collective):
        def noted(*args, **kwargs):
            frame = inspect.currentframe().f_back
            while frame.f_code.co_filename.endswith(("distributed.py", "contextlib.py")):
                frame = frame.f_back
            self.seen.append((frame.f_code.co_qualname, time.process_time() - self._left_at))
            result = collective(*args, **kwargs)
            self._left_at = time.process_time()
            return result

        return noted

    def attach(self, engine):
        if isinstance(engine, JobEngine):
            engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.jobs.update([type(engine).__name__]))


def run_rank(folder):
    meetings = Meetings()
    for name in ("all_reduce", "all_gather_object", "barrier"):
        setattr(dist, name, meetings.noting(getattr(dist, name)))
    run_config("pipeline", output_dir=folder / "run", **SETTINGS | {"evaluator::val_handlers": [meetings]})
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps({"seen": meetings.seen, "jobs": meetings.jobs}))


def report(folder, count):
    ranks, places = [read_json(folder / f"{rank}.json") for rank in range(count)], defaultdict(list)
    for meeting in zip(*(rank["seen"] for rank in ranks), strict=True):
        seconds = [own for _, own in meeting]
        places[meeting[0][0]].append((max(seconds), max(seconds) - np.mean(seconds)))
    print("| Place | Meetings | Busiest rank, s | Idle, s |\n" + "|---" * 4 + "|")
    for place, rows in sorted(places.items(), key=lambda item: -np.sum(item[1], 0)[1]):
        print("| {} | {} | {:.2f} | {:.2f} |".format(place, len(rows), *np.sum(rows, 0)))
    print("\nJobs of each rank:", [rank["jobs"] for rank in ranks])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, default=3)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return run_rank(options.folder)
    options.folder.mkdir(parents=True)
    run_process([*launcher(options.ranks), "-m", __spec__.name, str(options.folder)], timeout=3600)
    return report(options.folder, options.ranks)


if __name__ == "__main__":
    main()
