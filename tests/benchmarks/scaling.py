"""Time and peak memory of checking and of encoding, for a data set and for one ten times as large.

python -m tests.benchmarks.scaling MODEL_DIR [--cases N]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from monai_gen.data import write_phantoms
from tests.support import run_config


def measure(model_dir, data, output_dir):
    seconds = []
    for config in ("check", "check", "encode"):  # The second check remembers the first, and shows the fixed cost.
        start = time.perf_counter()
        run_config(config, base_model=model_dir, data=data, output_dir=output_dir)
        seconds.append(round(time.perf_counter() - start, 2))
    memory = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(json.dumps(dict(zip(("check_s", "check_again_s", "encode_s"), seconds, strict=True)) | {"peak_mib": memory}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir", help="a model trained on the phantoms")
    parser.add_argument("--cases", type=int, default=40)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.model_dir, *options.measure)
    with tempfile.TemporaryDirectory() as folder:
        for count in (options.cases, 10 * options.cases):
            arguments = [
                options.model_dir,
                "--measure",
                write_phantoms(Path(folder), count=count),
                Path(folder, str(count)),
            ]
            done = subprocess.run(
                [sys.executable, "-m", __spec__.name, *arguments], capture_output=True, text=True, check=True
            )
            print(count, "cases:", done.stdout.splitlines()[-1])


if __name__ == "__main__":
    main()
