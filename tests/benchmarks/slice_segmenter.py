"""The Dice of the report's 2D segmenter on a data list's held-out stacks.

python -m tests.benchmarks.slice_segmenter DATA [--steps 600]
"""

import argparse
import tempfile
from pathlib import Path

from monai_gen.data import check_data, read_data_list
from monai_gen.evaluation.page import written
from monai_gen.evaluation.real_scans import RealScans
from monai_gen.metrics.intervals import mean_of
from monai_gen.runner import Workflow
from tests.support import config_path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        split = RealScans(check_data(read_data_list(options.data), spatial_dims=2), cache=Path(folder)).split
        workflow = Workflow(config_path("evaluate"), output_dir=folder, segmenter_steps=options.steps)
        workflow.initialize()
        segmenter = workflow.parser.get_parsed_content("segmenter_recipe").train([split.other], like=split.other)
        print("Dice:", written(mean_of(segmenter.dice(split.held_out))))
