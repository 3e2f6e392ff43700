"""Writes the hippocampus data list with a `patient` column, since cases 2k-1 and 2k are two sides of one scan.

python -m tests.benchmarks.hippocampus Task04_Hippocampus hippocampus.json
"""

import sys
from pathlib import Path

from monai_gen.data import read_data_list
from monai_gen.utils.files import write_json

if __name__ == "__main__":
    listed = read_data_list(sys.argv[1])
    rows = [
        {"image": case.images[0], "label": case.label, "patient": (int(case.name.rpartition("_")[2]) + 1) // 2}
        for case in listed.cases
    ]
    write_json(Path(sys.argv[2]), {"modality": "MRI", "labels": listed.label_names, "training": rows})
