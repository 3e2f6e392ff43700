"""How many disguised copies of a run's training scans the report finds.

python -m tests.benchmarks.planted_copies RUN --data DATA
"""

import argparse
import tempfile
from pathlib import Path

from monai_gen.evaluation.real_scans import RealScans
from monai_gen.weights import ModelFolder
from tests.evaluation import faults
from tests.support import read_json, run_config

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training = RealScans(options.data, cache=folder, model=ModelFolder.open(options.run)).split.other.drawn(100)
        scans = [(case, case.read_image()) for case in training.cases]
        pairs = [(x.array[0], case.read_label(x.shape, x.affine).array[0], x.affine) for case, x in scans]
        samples = faults.write_set(folder / "copies", faults.disguised_copies(pairs), training.cases[0].modality)
        run_config(
            "evaluate", model_dir=options.run, data=options.data, samples=samples, measures="copies", output_dir=folder
        )
        print(
            "The lowest correlation:",
            min(read_json(folder / "report.json")["measures"]["copies"]["similarity"].values()),
        )
