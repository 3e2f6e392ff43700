"""A small data list that a test can change, and the least pipeline that trains on it."""

import csv

import numpy as np

from tests.support import QUICK, run_config, save_nifti, scan_pair

LEAST = {key: value for key, value in QUICK.items() if "phantom" not in key} | {
    "max_steps": None,
    "autoencoder_steps": 2,
    "diffusion_steps": 2,
    "controlnet_steps": 2,
    "adversarial_weight": 0,
    "num_previews": 0,
    "num_steps": 1,
    "max_validation_cases": 1,
    "checkpoint_interval": 1,
    "optimizer": "adamw",
    "roi_labels": [],
    "val_fraction": 0.3,
    "stages": "autoencoder,diffusion,controlnet,generate",
}


class Cohort:
    """Each patient has a folder with scan.nii and mask.nii, so cases' names depend on the others."""

    def __init__(self, folder, count=4):
        self.folder, self.list, self.run, self.rows = folder, folder / "cases.csv", folder / "run", {}
        for number in range(count):
            self.put(number)

    def put(self, number, *, version=0, **columns):
        image, label = scan_pair(number + 100 * version, (8, 8, 8))
        label = np.roll(label, number + version, 1)
        save_nifti(self.folder / f"p{number}/scan.nii", image + 40.0 * number * label)
        save_nifti(self.folder / f"p{number}/mask.nii", label)
        files = {"image": f"p{number}/scan.nii", "label": f"p{number}/mask.nii"}
        self.rows[number] = files | {"modality": "mri_t1", "patient": f"patient {number}"} | columns
        self.write()

    def remove(self, number):
        del self.rows[number]
        self.write()

    def write(self):
        with self.list.open("w", newline="", encoding="utf-8") as stream:
            writer = csv.DictWriter(stream, list({key: None for row in self.rows.values() for key in row}))
            writer.writeheader()
            writer.writerows(self.rows.values())

    def train(self, config="pipeline", *overlays, **settings):
        return run_config(config, *overlays, **{"data": self.list, "output_dir": self.run} | LEAST | settings)
