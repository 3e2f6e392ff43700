"""plan.yaml beside the same run by ./demo.sh, which should already have its environment.

python -m tests.benchmarks.plan_accuracy NEW_OUTPUT_DIR [the pipeline's flags]
"""

import re
import resource
import subprocess
import sys
import time
from pathlib import Path

from monai_gen.runner.planning.costs import size_of
from tests.support import ROOT, command, read_json

if __name__ == "__main__":
    folder, flags = Path(sys.argv[1]), sys.argv[2:]
    started = time.perf_counter()
    output = subprocess.run(
        [ROOT / "demo.sh", "--output_dir", folder, *flags], capture_output=True, text=True, check=True
    )
    seconds = time.perf_counter() - started
    # Read before the plan runs, since it is the peak over all children so far.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    real = {"seconds": seconds, "host_bytes": peak, "disk_bytes": size_of(folder) - size_of(folder / "phantoms")}
    started = time.perf_counter()
    subprocess.run([*command("plan", output_dir=folder / "plan"), *flags], capture_output=True, check=True)
    print(f"Planning took {time.perf_counter() - started:.0f} s")
    plan, took = read_json(folder / "plan/plan.json"), dict(re.findall(r"(\w+) took (\d+) s", output.stdout))
    for stage in plan["stages"]:
        print(f"{stage['name']}: planned {stage['seconds']:.0f} s, took {took.get(stage['name'], '?')} s")
    for key, value in real.items():
        print(f"{key}: planned {plan['total'][key]:.4g}, real {value:.4g}, ratio {plan['total'][key] / value:.2f}")
